add_library(moefuse_test_support STATIC backends.cpp specs.cpp tensors.cpp)
target_include_directories(moefuse_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(moefuse_test_support PUBLIC moefuse moefuse_internal GTest::gtest)
