target_sources(moefuse PRIVATE spec.cpp tensor.cpp validate.cpp)
