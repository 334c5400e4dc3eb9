target_sources(moefuse PRIVATE presets.cpp random.cpp)
