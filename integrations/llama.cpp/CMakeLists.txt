set(ggml ${MOEFUSE_LLAMA_SOURCE}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR
    "MOEFUSE_LLAMA_SOURCE: expected llama.cpp's source folder, got ${MOEFUSE_LLAMA_SOURCE}")
endif()

if(NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR "The llama.cpp plug-in needs OpenMP")
endif()

# What the plug-in compares with its host when it is loaded.
file(STRINGS ${ggml}/CMakeLists.txt lines REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
list(JOIN numbers . ggml_version)
set(ggml_commit "")
if(EXISTS ${MOEFUSE_LLAMA_SOURCE}/.git)
  execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY ${MOEFUSE_LLAMA_SOURCE}
                  OUTPUT_VARIABLE ggml_commit OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
set_source_files_properties(host.cpp PROPERTIES COMPILE_DEFINITIONS
  "MOEFUSE_GGML_VERSION=\"${ggml_version}\";MOEFUSE_GGML_COMMIT=\"${ggml_commit}\"")

add_library(moefuse_ggml_tensors STATIC tensors.cpp)
target_include_directories(moefuse_ggml_tensors PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(moefuse_ggml_tensors SYSTEM PUBLIC ${ggml}/include ${ggml}/src)
target_link_libraries(moefuse_ggml_tensors PUBLIC moefuse moefuse_internal)

# It links to no ggml: the functions that it calls are those of the program that loads it.
add_library(moefuse_llama MODULE
  backend.cpp claims.cpp describe.cpp host.cpp plugin.cpp recording.cpp report.cpp)
target_link_libraries(moefuse_llama PRIVATE moefuse_ggml_tensors nlohmann_json::nlohmann_json)
target_link_options(moefuse_llama PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(moefuse_llama PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The tests and the benchmark need that source built, too.
if(MOEFUSE_LLAMA_BUILD)
  add_library(moefuse_ggml_host INTERFACE)
  target_link_directories(moefuse_ggml_host INTERFACE ${MOEFUSE_LLAMA_BUILD}/bin)
  target_link_libraries(moefuse_ggml_host INTERFACE ggml ggml-base ggml-cpu)
  add_subdirectory(${PROJECT_SOURCE_DIR}/bench/cpu ${PROJECT_BINARY_DIR}/bench/cpu)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/llama ${PROJECT_BINARY_DIR}/tests/llama)
endif()
