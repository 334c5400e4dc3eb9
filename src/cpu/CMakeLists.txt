target_sources(moefuse PRIVATE backend.cpp experts.cpp gemm.cpp pieces.cpp router.cpp rows.cpp)
target_link_libraries(moefuse PRIVATE hwy::hwy)
