add_executable(beside_a_gpu beside_a_gpu.cpp)
target_compile_definitions(beside_a_gpu PRIVATE MOEFUSE_LLAMA_PLUGIN="$<TARGET_FILE:moefuse_llama>")
target_link_libraries(beside_a_gpu PRIVATE moefuse_ggml_tensors moefuse_ggml_host GTest::gtest_main)
