# A stand-in for libcuda.so.1 and NVRTC that runs the kernels on the host: `make test-emulated`.
find_package(Python REQUIRED COMPONENTS Interpreter)
add_library(gpu_emulator SHARED EXCLUDE_FROM_ALL
  driver.cpp
  interpreter.cpp
  machine.cpp
  memory.cpp
  scalar.cpp
  warp.cpp
)
set_target_properties(gpu_emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  CXX_VISIBILITY_PRESET default)
target_include_directories(gpu_emulator PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(gpu_emulator PRIVATE moefuse_internal ${CMAKE_DL_LIBS})
# Its stacks change under the return addresses.
target_compile_options(gpu_emulator PRIVATE -fcf-protection=none)
target_compile_definitions(gpu_emulator PRIVATE
  MOEFUSE_TRANSLATE="${Python_EXECUTABLE}","${CMAKE_CURRENT_SOURCE_DIR}/translate.py"
  MOEFUSE_OPTIONS="${CMAKE_CURRENT_BINARY_DIR}/kernels","${CMAKE_CXX_COMPILER}","${PROJECT_SOURCE_DIR}/src","${PROJECT_SOURCE_DIR}/tests")
