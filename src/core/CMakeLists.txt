target_sources(moefuse PRIVATE argument.cpp overlap.cpp spec.cpp tensor.cpp validate.cpp)
