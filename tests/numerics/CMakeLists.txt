moefuse_add_tests(numerics_tests
  accuracy_test.cpp
  ../cpu/cpu_test.cpp
  ../reference/compare_test.cpp
  ../reference/reference_test.cpp
  experts_test.cpp
  extras_test.cpp
  formats_test.cpp
  memory_test.cpp
  options_test.cpp
  property_test.cpp
  routing_test.cpp
  same_bits_test.cpp
  serving_test.cpp)
target_link_libraries(numerics_tests PRIVATE moefuse_test_support hwy::hwy)
