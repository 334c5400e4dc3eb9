// With the names of the Python classes' fields.
#pragma once

#include <nlohmann/json.hpp>

#include "moefuse/spec.h"

namespace moefuse::python {

inline nlohmann::json json_of(const Routing& routing) {
  return {{"num_experts", routing.num_experts},
          {"top_k", routing.top_k},
          {"score", to_string(routing.score)},
          {"normalize", routing.normalize},
          {"norm_min", routing.norm_min},
          {"norm_eps", routing.norm_eps},
          {"scale", routing.scale},
          {"num_groups", routing.num_groups},
          {"top_groups", routing.top_groups},
          {"group_top", routing.group_top}};
}

inline nlohmann::json json_of(const Activation& activation) {
  const auto bound = [](std::optional<float> value) {
    return value ? nlohmann::json(*value) : nlohmann::json();
  };
  return {{"name", to_string(activation.kind)},    {"alpha", activation.alpha},
          {"up_bias", activation.up_bias},         {"clamp", bound(activation.clamp)},
          {"clamp_after", activation.clamp_after}, {"gate_cap", bound(activation.gate_cap)},
          {"up_cap", bound(activation.up_cap)}};
}

}  // namespace moefuse::python
