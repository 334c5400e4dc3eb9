// How each family of models describes its MoE layers. A new one is a row in families.cpp.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/config.h"
#include "moefuse/spec.h"

namespace moefuse::checkpoint {

// Matrices are stored as [out, in]. An FP8 one has its scales under its name plus "_scale_inv".
struct ExpertNames {
  enum class Storage : std::uint8_t {
    // Three matrices for each expert. "{}" in a name stands for the expert's number.
    kApart,
    // `gate` is [E, 2I, H], gate rows first, and `down` is [E, H, I].
    kStacked,
  };

  Storage storage = Storage::kApart;
  std::string_view gate = {};
  std::string_view up = {};
  std::string_view down = {};
};

// One way to name the tensors of an MoE block. An empty name is a part that the family lacks.
struct Layout {
  // The block's name inside a decoder layer. The other names are inside the block.
  std::string_view block = "mlp";
  std::string_view router = "gate.weight";
  std::string_view selection_bias = {};
  ExpertNames experts = {};
  ExpertNames shared = {};
};

// Keys of config.json. An empty one is an option that the family does not read.
struct Keys {
  std::vector<std::string_view> num_experts = {"num_local_experts", "num_experts"};
  std::string_view top_k = "num_experts_per_tok";
  std::string_view expert_width = "moe_intermediate_size";
  std::string_view activation = "hidden_act";
  // n shared experts are stored as one, n times as wide.
  std::string_view shared_count = {};
  std::string_view normalize = {};
  std::string_view scale = {};
  std::string_view num_groups = {};
  std::string_view top_groups = {};
};

// The MoE layers among the first `count`.
using LayerRule = std::vector<int> (*)(const Config& config, int count);

struct Family {
  std::string_view model_type;
  // The routing where config.json says nothing.
  Routing routing = {};
  Keys keys = {};
  // Keys that the family's code accepts only one value of, if they are there at all.
  std::vector<std::pair<std::string_view, std::string_view>> fixed = {};
  LayerRule moe_layers = nullptr;
  // As published, and then as Transformers holds the tensors in memory.
  std::vector<Layout> layouts = {};
};

// The family that the config's model_type names.
const Family& find_family(const Config& config);

}  // namespace moefuse::checkpoint
