// One MoE layer of a real model, with its true shape, routing and activation, but with seeded
// random weights: block-FP8 experts and a BF16 router.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "moefuse/spec.h"

namespace moefuse::checkpoint {

std::vector<std::string> preset_names();

// Shapes and dtypes alone: every tensor's data is null.
LayerSpec preset_shapes(std::string_view name);

// With weights, on the CPU. For inputs of deviation 1 the logits have deviation 1, and gate and up
// now and then reach the clamps.
LayerSpec make_preset(std::string_view name);

}  // namespace moefuse::checkpoint
