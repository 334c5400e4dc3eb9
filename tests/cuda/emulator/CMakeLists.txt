# A stand-in for libcuda.so.1 and NVRTC that runs the kernels on the host.
find_package(Python REQUIRED COMPONENTS Interpreter)
add_library(gpu_emulator SHARED
  driver.cpp
  interpreter.cpp
  machine.cpp
  memory.cpp
  scalar.cpp
  warp.cpp
)
set_target_properties(gpu_emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  CXX_VISIBILITY_PRESET default)
target_include_directories(gpu_emulator PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(gpu_emulator PRIVATE moefuse_internal ${CMAKE_DL_LIBS})
# Its stacks change under the return addresses.
target_compile_options(gpu_emulator PRIVATE -fcf-protection=none)
target_compile_definitions(gpu_emulator PRIVATE
  MOEFUSE_TRANSLATE="${Python_EXECUTABLE}","${CMAKE_CURRENT_SOURCE_DIR}/translate.py"
  MOEFUSE_OPTIONS="${CMAKE_CURRENT_BINARY_DIR}/kernels","${CMAKE_CXX_COMPILER}","${PROJECT_SOURCE_DIR}/src","${PROJECT_SOURCE_DIR}/include","${PROJECT_SOURCE_DIR}/tests")

function(moefuse_emulate name program filter)
  add_test(NAME ${name} COMMAND ${program} --gtest_filter=${filter})
  set(folder ${CMAKE_CURRENT_BINARY_DIR})
  set(variables LD_LIBRARY_PATH=${folder} MOEFUSE_NVRTC=${folder}/libcuda.so.1
                MOEFUSE_CACHE_DIR=${folder}/cache MOEFUSE_REQUIRE_GPU=1 ${ARGN})
  # GoogleTest passes when its filter matches nothing.
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${variables}" FAIL_REGULAR_EXPRESSION "Running 0 tests")
endfunction()

# Both kernels in every width of tile, and each way into them. One test
# takes about ten seconds. `make test-emulated` has the other formats and options.
moefuse_emulate(Emulated.Fp8AndShared numerics_tests GpuOptionsTest.*/SharedGate_cuda)
moefuse_emulate(Emulated.Int4 numerics_tests GpuOptionsTest.*/Int4ZeroPoints_cuda)
moefuse_emulate(Emulated.SplitTiles numerics_tests GpuTilingTest.*/QuartersOfNibbles_cuda)
moefuse_emulate(Emulated.GroupedRouting numerics_tests RandomRouteTest.Matches*/sigmoid_8of256Grouped_cuda)
moefuse_emulate(Emulated.LogitsAndGivenIds numerics_tests ServingTest.Logits*/cuda)
moefuse_emulate(Emulated.AmpereFp8AndShared numerics_tests GpuOptionsTest.*/SharedGate_cuda MOEFUSE_ARCH=sm_80)
moefuse_emulate(Emulated.Peers distributed_tests PeersTest.LayersWithAScale*)
moefuse_emulate(FullEmulated.AmpereNvfp4 numerics_tests GpuOptionsTest.*/Nvfp4_cuda MOEFUSE_ARCH=sm_86)
moefuse_emulate(FullEmulated.AmpereRouterTiles numerics_tests GpuTilingTest.*/RouterTiles_cuda MOEFUSE_ARCH=sm_86)
moefuse_emulate(FullEmulated.Mxfp4WithFp8 numerics_tests GpuOptionsTest.*/Mxfp4WithFp8AndSpreadScales_cuda)
