target_sources(moefuse PRIVATE agreement.cpp collective_layer.cpp peer_layer.cpp plan.cpp shard.cpp
  wire.cpp)
