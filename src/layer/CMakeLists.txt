target_sources(moefuse PRIVATE device.cpp layer.cpp memory.cpp pieces.cpp)
