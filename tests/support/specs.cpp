#include "support/specs.h"

#include <cmath>

#include "support/tensors.h"

namespace moefuse::test {
namespace {

std::int64_t blocks(std::int64_t width) { return (width + kScaleBlock - 1) / kScaleBlock; }

struct Shapes {
  explicit Shapes(ExpertsShape shape)
      : gate_up{shape.experts, 2 * shape.inner, shape.hidden},
        down{shape.experts, shape.hidden, shape.inner},
        gate_up_scale{shape.experts, 2 * blocks(shape.inner), blocks(shape.hidden)},
        down_scale{shape.experts, blocks(shape.hidden), blocks(shape.inner)} {}

  Dims gate_up;
  Dims down;
  Dims gate_up_scale;
  Dims down_scale;
};

}  // namespace

ExpertsSpec random_experts(ExpertsShape shape, DType format, unsigned seed) {
  const Shapes shapes(shape);
  const double gate_up_deviation = 2 / std::sqrt(shape.hidden);
  const double down_deviation = 1 / std::sqrt(shape.inner);
  if (format != DType::kF8E4M3) {
    return {.gate_up = random_normal(format, shapes.gate_up, seed + 100, gate_up_deviation),
            .down = random_normal(format, shapes.down, seed + 200, down_deviation)};
  }
  // The codes span e4m3's range, and scales differ enough that a wrong block's would show.
  constexpr double kCodeDeviation = 100;
  const auto scales = [](const Dims& dims, unsigned scale_seed, double deviation) {
    const double mean = deviation / kCodeDeviation;
    return random_normal(DType::kF32, dims, scale_seed, 0.25 * mean, mean);
  };
  return {.gate_up = random_normal(format, shapes.gate_up, seed + 100, kCodeDeviation),
          .down = random_normal(format, shapes.down, seed + 200, kCodeDeviation),
          .gate_up_scale = scales(shapes.gate_up_scale, seed + 300, gate_up_deviation),
          .down_scale = scales(shapes.down_scale, seed + 400, down_deviation)};
}

Tensor random_input(std::int64_t tokens, int hidden, DType dtype, unsigned seed) {
  return random_normal(dtype, {tokens, hidden}, seed, 2);
}

LayerSpec random_layer(const LayerRecipe& recipe, DType format) {
  const int experts = recipe.routing.num_experts;
  LayerSpec spec{.router_weight = random_normal(recipe.router, {experts, recipe.hidden}, 11,
                                                1 / std::sqrt(recipe.hidden)),
                 .routing = recipe.routing,
                 .experts = random_experts({experts, recipe.hidden, recipe.inner}, format, 12)};
  spec.experts.activation = recipe.activation;
  if (recipe.selection_bias) spec.selection_bias = random_normal(DType::kF32, {experts}, 13, 0.1);
  if (recipe.shared_inner > 0) {
    spec.shared = random_experts({1, recipe.hidden, recipe.shared_inner}, format, 14);
    spec.shared->activation = recipe.activation;
  }
  if (recipe.biases) {
    const auto add_biases = [&](ExpertsSpec& target, unsigned seed) {
      const int count = target.num_experts();
      target.gate_up_bias =
          random_normal(*recipe.biases, {count, 2 * target.expert_width()}, seed, 2);
      target.down_bias = random_normal(*recipe.biases, {count, recipe.hidden}, seed + 1, 4);
    };
    spec.logit_bias = random_normal(*recipe.biases, {experts}, 15, 1);
    add_biases(spec.experts, 16);
    if (spec.shared) add_biases(*spec.shared, 18);
  }
  return spec;
}

ExpertsSpec lone_experts(const std::vector<LoneWeights>& weights, DType format,
                         ExpertsShape shape) {
  const Shapes shapes(shape);
  ExpertsSpec spec{.gate_up = zeros(format, shapes.gate_up), .down = zeros(format, shapes.down)};
  if (format == DType::kF8E4M3) {
    spec.gate_up_scale = make_tensor(DType::kF32, shapes.gate_up_scale, {1});
    spec.down_scale = make_tensor(DType::kF32, shapes.down_scale, {1});
  }
  for (std::int64_t e = 0; e < std::ssize(weights); ++e) {
    // In FP8 the value goes in the scale, which holds it whatever it is.
    const auto set = [&](const Tensor& matrices, const std::optional<Tensor>& scales,
                         std::int64_t row, double value) {
      fill(element(matrices, {e, row, 0}), scales ? std::copysign(1, value) : value);
      if (scales) fill(element(*scales, {e, blocks(row), 0}), std::abs(value));
    };
    set(spec.gate_up, spec.gate_up_scale, 0, weights[e].gate);
    set(spec.gate_up, spec.gate_up_scale, shape.inner, weights[e].up);
    set(spec.down, spec.down_scale, 0, weights[e].down);
  }
  return spec;
}

Tensor lone_input(std::int64_t tokens, int hidden) {
  std::vector<double> row(hidden);
  row[0] = 1;
  return make_tensor(DType::kF32, {tokens, hidden}, row);
}

}  // namespace moefuse::test
