target_sources(moefuse PRIVATE
  compare.cpp experts.cpp gguf.cpp numbers.cpp route_cases.cpp routing.cpp)
