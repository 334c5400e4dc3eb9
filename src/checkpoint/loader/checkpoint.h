// One MoE layer of a checkpoint folder: config.json, with single or sharded safetensors. Without
// `layer`, it is the first MoE layer.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/families/quantisation.h"
#include "moefuse/distributed.h"

namespace moefuse::checkpoint {

// Nothing for experts that are not quantised.
struct Recipes {
  std::optional<Recipe> routed = {};
  std::optional<Recipe> shared = {};
};

struct LayerInfo {
  // The family's first model_type.
  std::string family;
  int layer = 0;
  // The block has projections around this layer, and may have a shared expert beside it.
  bool is_latent = false;
  // Shapes and dtypes alone: every tensor's data is null.
  LayerSpec shapes = {};
  Recipes recipes = {};
  // Before any padding.
  std::int64_t expert_width = 0;
  std::int64_t shared_width = 0;
};

// Makes every check that `load_layer` makes, and reads no weights.
LayerInfo inspect_layer(const std::filesystem::path& folder, std::optional<int> layer);

LayerSpec load_layer(const std::filesystem::path& folder, std::optional<int> layer, Device device,
                     Rank rank = {}, std::optional<ActivationFormat> activations = std::nullopt);

// The safetensors files that the layer needs, relative to `folder`. So that a download can be
// planned, this reads only the configs and, if the model has one, the index.
std::vector<std::string> files_for_layer(const std::filesystem::path& folder,
                                         std::optional<int> layer);

}  // namespace moefuse::checkpoint
