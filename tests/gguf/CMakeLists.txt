moefuse_add_tests(gguf_tests formats_test.cpp separate_up_test.cpp)
target_link_libraries(gguf_tests PRIVATE moefuse_test_support hwy::hwy)

# For test_dequantiser.py.
add_executable(gguf_decode decode.cpp)
target_link_libraries(gguf_decode PRIVATE moefuse moefuse_internal hwy::hwy)
target_include_directories(gguf_decode PRIVATE ..)
