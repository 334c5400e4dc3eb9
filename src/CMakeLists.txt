set_target_properties(moefuse PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(folder core reference cpu cuda metal layer distributed graph checkpoint presets)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${folder}/*.cpp)
  target_sources(moefuse PRIVATE ${files})
  set_source_files_properties(${files} TARGET_DIRECTORY moefuse PROPERTIES UNITY_GROUP ${folder})
endforeach()
# Highway includes each of these again for every instruction set.
set_source_files_properties(cpu/activation.cpp cpu/gemm.cpp cpu/int8.cpp TARGET_DIRECTORY moefuse
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The test under TSan links its own objects in place of these two.
set_source_files_properties(cuda/jit/compiler.cpp cuda/jit/disk_cache.cpp TARGET_DIRECTORY moefuse
                            PROPERTIES UNITY_GROUP kernel_cache)

include(cuda/jit/embed.cmake)
add_subdirectory(metal)
# GCC makes no vector code of a loop whose comparisons might trap. No result changes.
set_source_files_properties(cpu/activation.cpp TARGET_DIRECTORY moefuse
                            PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
target_link_libraries(moefuse PRIVATE
  hwy::hwy ${CMAKE_DL_LIBS} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
