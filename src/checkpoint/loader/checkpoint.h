// One MoE layer of a checkpoint folder: config.json, with single or sharded safetensors. Without
// `layer`, it is the first MoE layer.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "moefuse/distributed.h"

namespace moefuse::checkpoint {

struct LayerInfo {
  // The family's first model_type.
  std::string family;
  int layer = 0;
  // The block has projections around this layer, and may have a shared expert beside it.
  bool is_latent = false;
  // Shapes and dtypes alone: every tensor's data is null.
  LayerSpec shapes = {};
};

// Makes every check that `load_layer` makes, and reads no weights.
LayerInfo inspect_layer(const std::filesystem::path& folder, std::optional<int> layer);

LayerSpec load_layer(const std::filesystem::path& folder, std::optional<int> layer, Device device,
                     Rank rank = {});

// The safetensors files that the layer needs, relative to `folder`. So that a download can be
// planned, this reads only config.json and, if the model has one, the index.
std::vector<std::string> files_for_layer(const std::filesystem::path& folder,
                                         std::optional<int> layer);

}  // namespace moefuse::checkpoint
