set(MOEFUSE_LLAMA_HOST "" CACHE STRING
  "The version/commit of a ggml that was built from MOEFUSE_LLAMA_SOURCE, but cannot show it")

include(GNUInstallDirs)
include(source.cmake)

if(NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR "The llama.cpp plug-in needs OpenMP")
endif()

# What the plug-in compares with its host when it is loaded.
set_property(SOURCE host.cpp PROPERTY COMPILE_DEFINITIONS
  MOEFUSE_GGML_VERSION="${ggml_version}" MOEFUSE_GGML_COMMIT="${ggml_commit}"
  MOEFUSE_LLAMA_HOST="${MOEFUSE_LLAMA_HOST}")

add_library(moefuse_ggml_tensors STATIC tensors.cpp)
target_include_directories(moefuse_ggml_tensors PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(moefuse_ggml_tensors SYSTEM PUBLIC ${ggml}/include ${ggml}/src)
target_link_libraries(moefuse_ggml_tensors PUBLIC moefuse moefuse_internal)

# It links to no ggml: the functions that it calls are those of the program that loads it.
add_library(moefuse_llama MODULE
  backend.cpp census.cpp claims.cpp describe.cpp host.cpp plugin.cpp prepare.cpp recording.cpp
  report.cpp)
target_link_libraries(moefuse_llama PRIVATE moefuse_ggml_tensors nlohmann_json::nlohmann_json)
target_link_options(moefuse_llama PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(moefuse_llama PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS moefuse_llama LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT llama)

# The tests and the benchmark need that source built, too.
if(MOEFUSE_LLAMA_BUILD)
  add_library(moefuse_ggml_host INTERFACE)
  target_link_directories(moefuse_ggml_host INTERFACE ${MOEFUSE_LLAMA_BUILD}/bin)
  target_link_libraries(moefuse_ggml_host INTERFACE ggml ggml-base ggml-cpu)
  add_subdirectory(${PROJECT_SOURCE_DIR}/bench/cpu ${PROJECT_BINARY_DIR}/bench/cpu)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/llama ${PROJECT_BINARY_DIR}/tests/llama)
endif()
