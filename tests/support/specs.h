// Experts and layers on the CPU, with seeded random weights or with known outputs.
#pragma once

#include <optional>
#include <vector>

#include "moefuse/spec.h"

namespace moefuse::test {

struct ExpertsShape {
  int experts = 0;
  int hidden = 0;
  int inner = 0;
};

// With `random_input`, gate and up have a deviation of about 4, so that they reach the clamps.
ExpertsSpec random_experts(ExpertsShape shape, DType format, unsigned seed = 1);
// Values of deviation 2.
Tensor random_input(std::int64_t tokens, int hidden, DType dtype, unsigned seed = 2);

// A layer, but for the format of its experts. The GPU compiles a kernel for each, which takes
// seconds, so tests share them.
struct LayerRecipe {
  Routing routing = {};
  int hidden = 0;
  int inner = 0;
  Activation activation = {};
  DType input = DType::kBF16;
  DType router = DType::kBF16;
  bool selection_bias = false;
  // Of the logits and of both projections.
  std::optional<DType> biases = {};
  // Zero for no shared expert.
  int shared_inner = 0;
};

inline constexpr LayerRecipe kPlainLayer = {
    .routing = {.num_experts = 16, .top_k = 8, .normalize = true}, .hidden = 256, .inner = 128};

inline constexpr LayerRecipe kGroupedLayer = {.routing = {.num_experts = 35,
                                                          .top_k = 3,
                                                          .score = Score::kSigmoid,
                                                          .normalize = true,
                                                          .norm_eps = 1e-20F,
                                                          .scale = 2.5F,
                                                          .num_groups = 7,
                                                          .top_groups = 2},
                                              .hidden = 512,
                                              .inner = 256,
                                              .input = DType::kF32,
                                              .router = DType::kF32,
                                              .selection_bias = true,
                                              .shared_inner = 128};

LayerSpec random_layer(const LayerRecipe& recipe, DType format);

// An expert whose three matrices are zero but for their first entries. For the input (1, 0, ...)
// its output is (down * activation(gate, up), 0, ...), and since a value that is alone in its
// group survives quantisation, the GPU gets the same.
struct LoneWeights {
  double gate = 0;
  double up = 0;
  double down = 1;
};

inline constexpr ExpertsShape kLoneShape = {.experts = 8, .hidden = 128, .inner = 128};

// Experts past the end of `weights` are zero.
ExpertsSpec lone_experts(const std::vector<LoneWeights>& weights, DType format,
                         ExpertsShape shape = kLoneShape);
// Rows of (1, 0, ...), in F32.
Tensor lone_input(std::int64_t tokens, int hidden = kLoneShape.hidden);
// SiLU(32) is 32 to FP32's precision.
constexpr LoneWeights returning(double value) { return {32, 1.0 / 32, value}; }

}  // namespace moefuse::test
