target_sources(
  moefuse
  PRIVATE block.cpp
          checkpoint.cpp
          compressed_tensors.cpp
  config.cpp
          description.cpp
          families.cpp
          file.cpp
          json.cpp
          layer_rules.cpp
          matrix.cpp
          presets.cpp
          quantisation.cpp
          random.cpp
          safetensors.cpp
          stack.cpp
          store.cpp)
target_link_libraries(moefuse PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
