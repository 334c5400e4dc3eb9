# Writes `output`, which defines embedded_headers() with the text of every file that NVRTC may
# include. Adding, removing or editing one of them makes the next build run CMake again.
function(moefuse_embed_headers output)
  set(root ${PROJECT_SOURCE_DIR}/src)
  file(GLOB names CONFIGURE_DEPENDS RELATIVE ${root}
       ${root}/math/*.h ${root}/cuda/kernels/*.h ${root}/cuda/kernels/*.cuh)
  set(entries "")
  foreach(name IN LISTS names)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${root}/${name})
    file(READ ${root}/${name} text)
    string(APPEND entries "    {\"${name}\", R\"moefuse_header(${text})moefuse_header\"},\n")
  endforeach()
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/embedded_headers.cpp.in ${output} @ONLY)
endfunction()
