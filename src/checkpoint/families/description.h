#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/families/families.h"
#include "checkpoint/families/quantisation.h"

namespace moefuse::checkpoint {

inline constexpr int kMaxLayers = 4096;

// All that config.json says about one MoE layer.
struct Description {
  const Family& family;
  int layer = 0;
  // Which of the draft layers it is, if it comes after the model's own.
  std::optional<int> draft = {};
  Routing routing = {};
  Activation activation = {};
  Activation shared_activation = {};
  std::int64_t hidden_width = 0;
  std::int64_t expert_width = 0;
  // What the routed experts read and write in place of the hidden width, or else zero.
  std::int64_t latent_width = 0;
  // Zero without a shared expert.
  std::int64_t shared_width = 0;
  // Counted in `routing.num_experts`.
  int identity_experts = 0;
  // The vocabulary's size, in a layer that takes its experts from a table, or else zero.
  std::int64_t table_rows = 0;
  // False where the family has one and this layer does not.
  bool has_selection_bias = true;
  // Of a checkpoint. A model in memory shows its own in its tensors.
  Quantisation quantisation = {};

  // The layout without the names that this layer has no use for.
  Layout parts_of(Layout layout) const;
};

// Without `layer`, the first MoE layer. Refuses by name whatever is not implemented.
Description describe(const Config& model, std::optional<int> layer);

}  // namespace moefuse::checkpoint
