# The kernel cache's tests under TSan. These objects take the place of the library's own.
set(jit ${PROJECT_SOURCE_DIR}/src/cuda/jit)
add_executable(kernel_cache_tsan
  ../cuda/jit/cache_test.cpp ../cuda/runtime/memo_test.cpp ${jit}/compiler.cpp ${jit}/disk_cache.cpp)
target_include_directories(kernel_cache_tsan PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(kernel_cache_tsan PRIVATE -O0 -fsanitize=thread)
target_link_libraries(kernel_cache_tsan PRIVATE
  moefuse moefuse_internal GTest::gmock GTest::gtest_main -fsanitize=thread)
add_test(NAME Races.KernelCache COMMAND kernel_cache_tsan --gtest_filter=*Threads*:*AHit*)
