# Refuses a MOEFUSE_LLAMA_SOURCE that the plug-in cannot be compiled against. Sets ggml to its ggml
# folder, and ggml_version and ggml_commit.
set(ggml ${MOEFUSE_LLAMA_SOURCE}/ggml)
set(ggml_headers ${ggml}/include/ggml.h ${ggml}/src/ggml-impl.h ${ggml}/src/ggml-backend-impl.h)

function(moefuse_refuse_source expected received)
  message(FATAL_ERROR "MOEFUSE_LLAMA_SOURCE: expected ${expected}, got ${received}. "
    "`make llama` fetches and builds a llama.cpp that fits.")
endfunction()

set(declarations "")
foreach(header IN LISTS ggml_headers)
  if(NOT EXISTS ${header})
    moefuse_refuse_source("llama.cpp's source folder" "${MOEFUSE_LLAMA_SOURCE}, which lacks ${header}")
  endif()
  file(READ ${header} text)
  string(APPEND declarations "${text}")
endforeach()

string(REGEX MATCH "#define GGML_BACKEND_API_VERSION +([0-9]+)" definition "${declarations}")
set(api "${CMAKE_MATCH_1}")
if(NOT api MATCHES "^[23]$")
  moefuse_refuse_source("ggml's back-end API 2 or 3" "API ${api}")
endif()

# These came while the API's number stayed at 2.
foreach(needed "uint64_t uid" GGML_TENSOR_FLAG_COMPUTE GGML_OP_FILL graph_optimize)
  if(NOT declarations MATCHES "${needed}")
    moefuse_refuse_source("a ggml that declares '${needed}', as 0.11.1 does" "an older one")
  endif()
endforeach()

file(STRINGS ${ggml}/CMakeLists.txt lines REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
list(JOIN numbers . ggml_version)

# Without a .git of its own, git would name the commit of whatever repository lies around it.
set(ggml_commit "")
if(EXISTS ${MOEFUSE_LLAMA_SOURCE}/.git)
  execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY ${MOEFUSE_LLAMA_SOURCE}
                  OUTPUT_VARIABLE ggml_commit OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
if(ggml_commit STREQUAL "")
  set(ggml_commit unknown)
endif()
