moefuse_add_tests(numerics_tests
  accuracy_test.cpp
  experts_test.cpp
  memory_test.cpp
  routing_test.cpp
  same_bits_test.cpp)
target_link_libraries(numerics_tests PRIVATE moefuse_test_support)
