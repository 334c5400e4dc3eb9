# Compiled shaders find the lanes among the executable's symbols.
moefuse_add_tests(metal_tests buffers_test.cpp lanes.cpp)
set_target_properties(metal_tests PROPERTIES ENABLE_EXPORTS ON)
target_link_libraries(metal_tests PRIVATE moefuse_test_graphs)
target_compile_definitions(metal_tests PRIVATE
  MOEFUSE_METAL_COMPILER="${CMAKE_CURRENT_SOURCE_DIR}/metal_compiler.py"
  MOEFUSE_METAL_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
