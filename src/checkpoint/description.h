#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/families.h"

namespace moefuse::checkpoint {

inline constexpr int kMaxLayers = 4096;

// All that config.json says about one MoE layer.
struct Description {
  const Family& family;
  int layer = 0;
  Routing routing = {};
  Activation activation = {};
  std::int64_t hidden_width = 0;
  std::int64_t expert_width = 0;
  // Zero without a shared expert.
  std::int64_t shared_width = 0;
};

// Without `layer`, the first MoE layer. Refuses by name whatever is not implemented.
Description describe(const Config& config, std::optional<int> layer);

}  // namespace moefuse::checkpoint
