#include "checkpoint/families/layer_rules.h"

#include <algorithm>
#include <sstream>

namespace moefuse::checkpoint {
namespace {

int step_of(const Config& config, std::string_view key) {
  return config.has(key) ? config.size({key}) : 1;
}

bool is_listed(const Config& config, std::string_view key, int layer) {
  return std::ranges::count(config.option<std::vector<int>>(key, {}), layer) > 0;
}

}  // namespace

bool every_layer(const Config& /*config*/, int /*layer*/) { return true; }

bool at_sparse_steps(const Config& config, int layer) {
  return (layer + 1) % step_of(config, "decoder_sparse_step") == 0 &&
         !is_listed(config, "mlp_only_layers", layer);
}

bool after_dense_layers(const Config& config, int layer, int dense) {
  constexpr std::string_view kFrequency = "moe_layer_freq";
  // MiniMax lists a flag for each layer under this key.
  if (config.length(kFrequency)) return config.find<int>(config.key_at(kFrequency, layer)) != 0;
  return layer >= config.option("first_k_dense_replace", dense) &&
         layer % step_of(config, kFrequency) == 0;
}

bool in_ernie_range(const Config& config, int layer) {
  // -1 is the last layer.
  const float last = config.option("moe_layer_end_index", -1.0F, -1.0F);
  return (layer + 1) % step_of(config, "moe_layer_interval") == 0 &&
         layer >= config.option("moe_layer_start_index", 1) &&
         (last < 0 || static_cast<float>(layer) <= last);
}

bool in_llama4_list(const Config& config, int layer) {
  if (config.has("moe_layers")) return is_listed(config, "moe_layers", layer);
  return (layer + 1) % step_of(config, "interleave_moe_layer_step") == 0;
}

bool in_step_list(const Config& config, int layer) {
  constexpr std::string_view kKey = "moe_layers_enum";
  if (!config.has(kKey)) return layer >= 3;
  if (config.length(kKey)) return is_listed(config, kKey, layer);
  // Such as "3,4,5".
  std::istringstream list(config.option<std::string>(kKey, {}));
  char comma = 0;
  for (int listed = 0; list >> listed; list >> comma) {
    if (listed == layer) return true;
  }
  return false;
}

bool in_nemotron_pattern(const Config& config, int layer) {
  if (config.has("layers_block_type")) {
    return config.find<std::string>(config.key_at("layers_block_type", layer)) == "moe";
  }
  const auto pattern = config.option<std::string>("hybrid_override_pattern", {});
  return layer < std::ssize(pattern) && pattern[layer] == 'E';
}

bool after_lfm2_dense_layers(const Config& config, int layer) {
  return layer >= config.option("num_dense_layers", 2);
}

bool where_gemma_enables(const Config& config, int /*layer*/) {
  return config.option("enable_moe_block", false);
}

}  // namespace moefuse::checkpoint
