# Defines embedded_headers() with the text of every file that NVRTC may include. Adding, removing or
# editing one of them makes the next build run CMake again.
file(GLOB_RECURSE files CONFIGURE_DEPENDS math/*.h cuda/kernels/*.h cuda/kernels/*.cuh
     ${PROJECT_SOURCE_DIR}/include/moefuse/kinds.h)
foreach(file IN LISTS files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  string(REGEX REPLACE ".*/(src|include)/" "" name ${file})
  file(READ ${file} text)
  string(APPEND entries "    {\"${name}\", R\"moefuse_header(${text})moefuse_header\"},\n")
endforeach()
configure_file(cuda/jit/embedded_headers.cpp.in embedded_headers.cpp @ONLY)
target_sources(moefuse PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp)
