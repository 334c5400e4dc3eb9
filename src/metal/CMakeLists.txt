# A shader is one text, so its parts are embedded without the lines that join them as files.
foreach(file ../math/portable.h ../math/scores.h ../math/activation.h kernels/numbers.metal
             kernels/route.metal kernels/activate.metal kernels/reduce.metal)
  get_filename_component(file ${file} ABSOLUTE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  get_filename_component(name ${file} NAME_WE)
  file(READ ${file} text)
  string(REGEX REPLACE "#pragma once\n|#include \"[^\"]*\"\n" "" ${name}_text "${text}")
endforeach()
configure_file(texts.h.in metal/texts.h @ONLY)
target_include_directories(moefuse PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
