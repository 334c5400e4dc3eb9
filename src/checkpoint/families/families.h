// How each family of models describes its MoE layers. A new one is a row in families.cpp.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/families/layer_rules.h"
#include "checkpoint/families/names.h"
#include "checkpoint/files/config.h"
#include "moefuse/spec.h"

namespace moefuse::checkpoint {

struct Description;

// Keys of config.json. An empty one is an option that the family does not read. Where a file has
// two synonyms, the first is the one that Transformers obeys.
struct Keys {
  Synonyms num_layers = {"num_hidden_layers"};
  // The MoE layers that follow those, for speculative decoding.
  Synonyms draft_layers = {};
  Synonyms num_experts = {"n_routed_experts", "num_local_experts", "num_experts",
                          "moe_num_experts"};
  Synonyms top_k = {"num_experts_per_tok"};
  Synonyms expert_width = {"moe_intermediate_size"};
  std::string_view latent_width = {};
  // n shared experts are stored as one, n times as wide as a routed one.
  Synonyms shared_count = {};
  Synonyms shared_width = {};
  Synonyms normalize = {};
  std::string_view norm_min = {};
  std::string_view scale = {};
  Synonyms num_groups = {};
  std::string_view top_groups = {};
  std::string_view activation = "hidden_act";
  std::string_view alpha = {};
  std::string_view clamp = {};
  // Only where it differs from `clamp`.
  std::string_view shared_clamp = {};
};

using KeyedTexts = std::vector<std::pair<std::string_view, std::string_view>>;

struct Family {
  Synonyms model_types;
  // The class that `architectures` names, where the released config.json has no model_type.
  std::string_view architecture = {};
  // These three hold where config.json says nothing.
  Routing routing = {};
  Activation activation = {};
  int shared_count = 0;
  bool weight_on_input = false;
  Keys keys = {};
  // Keys that the family's code accepts only one value of, if they are there at all.
  KeyedTexts fixed = {};
  // Keys that must be off, each with the reason.
  KeyedTexts unimplemented = {};
  LayerRule is_moe = every_layer;
  // For what no other family has.
  void (*adjust)(const Config& config, Description& description) = nullptr;
  // As published. The last is how Transformers holds the tensors in memory.
  std::vector<Layout> layouts = {};
};

// The family's layouts, and each again with its experts as quantisers save them: split into
// `experts.N.gate_proj` and so on.
std::vector<Layout> stored_layouts(const Family& family);

// The family that the config's model_type names.
const Family& find_family(const Config& config);

}  // namespace moefuse::checkpoint
