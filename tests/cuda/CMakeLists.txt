# These fork, so they are kept apart from the tests that start the driver.
moefuse_add_tests(cuda_jit_test
  jit/cache_test.cpp
  jit/jit_test.cpp
  runtime/memo_test.cpp
)
target_compile_definitions(cuda_jit_test PRIVATE MOEFUSE_SOURCE_FOLDER="${PROJECT_SOURCE_DIR}/src")

moefuse_add_tests(cuda_test
  runtime/device_test.cpp
)

moefuse_add_tests(cuda_kernels_test
  kernels/busy_card_test.cpp
  kernels/compile_test.cpp
  kernels/schedule_test.cpp
  launch/scratch_test.cpp
  launch/streams_test.cpp
  launch/support_test.cpp
  launch/workspace_test.cpp
)
target_link_libraries(cuda_kernels_test PRIVATE moefuse_test_support)

moefuse_add_tests(cuda_allocation_test launch/allocation_test.cpp)
target_link_libraries(cuda_allocation_test PRIVATE moefuse_test_support)

# Only where a toolkit of CUDA 12 or later is installed. The library itself needs none.
find_package(CUDAToolkit 12 QUIET)
if(TARGET CUDA::nvrtc AND TARGET CUDA::cuda_driver)
  moefuse_add_tests(cuda_declarations_test runtime/declarations_test.cpp)
  target_include_directories(cuda_declarations_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(cuda_declarations_test PRIVATE
    MOEFUSE_DRIVER_LIBRARY="${CUDA_cuda_driver_LIBRARY}")
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_subdirectory(emulator)
endif()
