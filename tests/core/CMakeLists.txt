moefuse_add_tests(core_test
  overlap_test.cpp
  tensor_test.cpp
  validate_call_test.cpp
  validate_spec_test.cpp
)
moefuse_add_tests(layer_test layer_test.cpp)
