#include "presets/presets.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/loader/weight_memory.h"
#include "core/fail.h"
#include "core/parts.h"
#include "presets/random.h"

namespace moefuse::checkpoint {
namespace {

struct Preset {
  std::string_view name;
  std::int64_t hidden_width = 0;
  std::int64_t expert_width = 0;
  std::int64_t shared_width = 0;
  Routing routing = {};
  bool has_selection_bias = false;
  Activation activation = {};
};

std::vector<Preset> presets() {
  return {
      {.name = "qwen3-30b",
       .hidden_width = 2048,
       .expert_width = 768,
       .routing = {.num_experts = 128, .top_k = 8, .normalize = true}},
      {.name = "deepseek-v4-flash",
       .hidden_width = 4096,
       .expert_width = 2048,
       .shared_width = 2048,
       .routing = {.num_experts = 256,
                   .top_k = 6,
                   .score = Score::kSqrtSoftplus,
                   .normalize = true,
                   .scale = 1.5F},
       .has_selection_bias = true,
       .activation = {.clamp = 10.0F}},
      {.name = "minimax-m3",
       .hidden_width = 6144,
       .expert_width = 3072,
       .shared_width = 3072,
       .routing = {.num_experts = 128,
                   .top_k = 4,
                   .score = Score::kSigmoid,
                   .normalize = true,
                   .scale = 2.0F},
       .has_selection_bias = true,
       .activation = Activation::named("swigluoai")},
      {.name = "deepseek-v3",
       .hidden_width = 7168,
       .expert_width = 2048,
       .shared_width = 2048,
       .routing = {.num_experts = 256,
                   .top_k = 8,
                   .score = Score::kSigmoid,
                   .normalize = true,
                   .norm_eps = 1e-20F,
                   .scale = 2.5F,
                   .num_groups = 8,
                   .top_groups = 4},
       .has_selection_bias = true},
  };
}

// Of gate and up. One value in 20 passes a clamp of 7, and one in 200 a clamp of 10.
constexpr float kProjectionDeviation = 3.5F;
// The activation's output has a deviation near 8, which the down projection takes back to 1.
constexpr float kDownGain = 0.125F;
// Enough to change many tokens' choice, while an expert's load moves by a tenth or so.
constexpr float kLargestSelectionBias = 0.005F;

using Allocator = Tensor (*)(DType, const Dims&);

ExpertsSpec lay_out_experts(const Preset& preset, std::int64_t count, std::int64_t width,
                            Allocator allocate) {
  const std::int64_t hidden = preset.hidden_width;
  const std::int64_t hidden_blocks = hidden / kScaleBlock;
  const std::int64_t width_blocks = width / kScaleBlock;
  return {.gate_up = allocate(DType::kF8E4M3, {count, 2 * width, hidden}),
          .down = allocate(DType::kF8E4M3, {count, hidden, width}),
          .activation = preset.activation,
          .gate_up_scale = allocate(DType::kF32, {count, 2 * width_blocks, hidden_blocks}),
          .down_scale = allocate(DType::kF32, {count, hidden_blocks, width_blocks})};
}

LayerSpec lay_out(std::string_view name, Allocator allocate) {
  const std::vector<Preset> table = presets();
  const auto preset = std::ranges::find(table, name, &Preset::name);
  if (preset == table.end()) {
    fail("preset: expected one of {}, got '{}'", fmt::join(preset_names(), ", "), name);
  }
  const std::int64_t count = preset->routing.num_experts;
  LayerSpec spec{.router_weight = allocate(DType::kBF16, {count, preset->hidden_width}),
                 .routing = preset->routing,
                 .experts = lay_out_experts(*preset, count, preset->expert_width, allocate)};
  if (preset->has_selection_bias) spec.selection_bias = allocate(DType::kF32, {count});
  if (preset->shared_width > 0) {
    spec.shared = lay_out_experts(*preset, 1, preset->shared_width, allocate);
  }
  return spec;
}

// The deviation of weights that multiply an input's deviation by `gain`.
float weight_deviation(const Tensor& weights, float gain) {
  return gain / std::sqrt(static_cast<float>(weights.shape[weights.rank() - 1]));
}

void fill_experts(const ExpertsSpec& spec, std::uint64_t seed) {
  for (const Projection& projection : stored_projections(spec)) {
    const float gain = projection.name == "down" ? kDownGain : kProjectionDeviation;
    const float mean_scale = weight_deviation(projection.weights, gain) / kFp8Deviation;
    fill_bell_fp8(projection.weights, seed++);
    fill_uniform_f32(projection.scales.value(), seed++, 0.5F * mean_scale, 1.5F * mean_scale);
  }
}

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Preset& preset : presets()) names.emplace_back(preset.name);
  return names;
}

LayerSpec preset_shapes(std::string_view name) {
  return lay_out(
      name, [](DType dtype, const Dims& shape) { return Tensor::view(nullptr, dtype, shape); });
}

LayerSpec make_preset(std::string_view name) {
  LayerSpec spec =
      lay_out(name, [](DType dtype, const Dims& shape) { return allocate_weights(dtype, shape); });
  fill_bell_bf16(spec.router_weight, 1, weight_deviation(spec.router_weight, 1.0F));
  if (spec.selection_bias) {
    fill_uniform_f32(*spec.selection_bias, 2, -kLargestSelectionBias, kLargestSelectionBias);
  }
  fill_experts(spec.experts, 10);
  if (spec.shared) fill_experts(*spec.shared, 20);
  return spec;
}

}  // namespace moefuse::checkpoint
