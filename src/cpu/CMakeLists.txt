target_sources(moefuse PRIVATE
  activation.cpp backend.cpp experts.cpp gemm.cpp int8.cpp pieces.cpp router.cpp rows.cpp
  threads.cpp workspace.cpp)
# GCC makes no vector code of a loop whose comparisons might trap. No result changes.
set_source_files_properties(activation.cpp TARGET_DIRECTORY moefuse
                            PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
target_link_libraries(moefuse PRIVATE hwy::hwy)
