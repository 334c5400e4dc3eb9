target_sources(moefuse PRIVATE backend.cpp experts.cpp gemm.cpp router.cpp rows.cpp)
target_link_libraries(moefuse PRIVATE hwy::hwy)
