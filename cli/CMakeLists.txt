add_executable(moefuse_cli bench.cpp check.cpp cpu_limits.cpp explain.cpp extras.cpp gpu_limits.cpp
                           main.cpp model.cpp plot.cpp progress.cpp run.cpp same_bits.cpp warm.cpp)
set_target_properties(moefuse_cli PROPERTIES OUTPUT_NAME moefuse
                                             RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# Highway includes cpu_limits.cpp again, by this path, for each instruction set.
target_include_directories(moefuse_cli PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(moefuse_cli PRIVATE MOEFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(moefuse_cli PRIVATE moefuse moefuse_internal CLI11::CLI11 hwy::hwy
                                          nlohmann_json::nlohmann_json)
