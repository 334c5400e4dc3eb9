// The ways that config.json says which layers are MoE. Each follows Transformers.
#pragma once

#include "checkpoint/files/config.h"

namespace moefuse::checkpoint {

using LayerRule = bool (*)(const Config& config, int layer);

bool every_layer(const Config& config, int layer);
// By decoder_sparse_step and mlp_only_layers.
bool at_sparse_steps(const Config& config, int layer);
// By first_k_dense_replace, whose default is `dense`, and moe_layer_freq.
bool after_dense_layers(const Config& config, int layer, int dense);
bool in_ernie_range(const Config& config, int layer);
bool in_llama4_list(const Config& config, int layer);
bool in_step_list(const Config& config, int layer);
bool in_nemotron_pattern(const Config& config, int layer);
bool after_lfm2_dense_layers(const Config& config, int layer);
bool where_gemma_enables(const Config& config, int layer);

template <int kDense>
bool after_dense(const Config& config, int layer) {
  return after_dense_layers(config, layer, kDense);
}

// By mlp_layer_types, which Transformers writes in place of the published keys.
template <LayerRule kPublished>
bool as_listed_or(const Config& config, int layer) {
  if (!config.has("mlp_layer_types")) return kPublished(config, layer);
  return config.find<std::string>(config.key_at("mlp_layer_types", layer)) != "dense";
}

}  // namespace moefuse::checkpoint
