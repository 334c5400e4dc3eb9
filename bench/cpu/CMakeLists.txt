find_package(PkgConfig REQUIRED)
pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET openblas)

add_executable(cpu_bench EXCLUDE_FROM_ALL
  ggml_layer.cpp main.cpp scaled_layers.cpp ${PROJECT_SOURCE_DIR}/cli/cpu_limits.cpp)
target_include_directories(cpu_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(cpu_bench PRIVATE
  moefuse_ggml_tensors moefuse_ggml_host CLI11::CLI11 hwy::hwy PkgConfig::OpenBLAS)
