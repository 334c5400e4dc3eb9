target_sources(moefuse PRIVATE compare.cpp experts.cpp numbers.cpp routing.cpp)
