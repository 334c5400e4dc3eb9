#include "distributed/shards.h"

#include <utility>

#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

constexpr LayerRecipe kRecipe = {.routing = {.num_experts = 11, .top_k = 3, .normalize = true},
                                 .hidden = kSpreadHidden,
                                 .inner = 160,
                                 .selection_bias = true,
                                 .shared_inner = 96};

void keep_experts(ExpertsSpec& experts, ExpertRange range) {
  const auto keep = [&](Tensor& tensor) {
    tensor = tensor.slice(0, range.first, range.first + range.count);
  };
  keep(experts.gate_up);
  keep(experts.down);
  for (auto* tensor : {&experts.gate_up_scale, &experts.down_scale, &experts.gate_up_bias,
                       &experts.down_bias, &experts.up, &experts.up_scale, &experts.up_bias}) {
    if (*tensor) keep(**tensor);
  }
}

}  // namespace

LayerSpec plain_layer() { return random_layer(kRecipe, DType::kF8E4M3); }

LayerSpec unusual_layer() {
  LayerRecipe recipe = kRecipe;
  recipe.biases = DType::kF32;
  LayerSpec spec = random_layer(recipe, DType::kBF16);
  spec.experts.identity_experts = 3;
  keep_experts(spec.experts, {0, 8});
  spec.experts.weight_on_input = spec.shared.value().weight_on_input = true;
  spec.shared_gate = random_normal(DType::kBF16, {1, kSpreadHidden}, 1, 0.05);
  return spec;
}

LayerSpec mxfp4_layer() {
  LayerSpec spec = plain_layer();
  const auto requantise = [](Tensor& weights, std::optional<Tensor>& scales) {
    const Dims shape = weights.shape;
    weights.dtype = DType::kF4E2M1x2;
    weights = weights.slice(2, 0, shape[2] / 2);
    scales = make_tensor(DType::kF8E8M0, {shape[0], shape[1], shape[2] / 32},
                         {120, 122, 121, 119, 123, 120, 121});
  };
  requantise(spec.experts.gate_up, spec.experts.gate_up_scale);
  requantise(spec.experts.down, spec.experts.down_scale);
  spec.experts.activations = ActivationFormat::kFp8;
  return spec;
}

LayerSpec scaled_layer() {
  LayerSpec spec = plain_layer();
  ExpertsSpec& experts = spec.experts;
  const auto second_half = [](Tensor& both) {
    const std::int64_t rows = both.shape[1] / 2;
    return std::exchange(both, both.slice(1, 0, rows)).slice(1, rows, 2 * rows);
  };
  experts.up = second_half(experts.gate_up);
  experts.up_scale = second_half(experts.gate_up_scale.value());
  experts.output_scale = 1.7F;
  spec.shared_gate = random_normal(DType::kBF16, {1, kSpreadHidden}, 1, 0.05);
  return spec;
}

Tensor skip_every_third_row(const Tensor& x) {
  Tensor skip = Tensor::empty(DType::kBool, {x.shape[0]});
  for (std::int64_t row = 0; row < x.shape[0]; ++row) {
    static_cast<bool*>(skip.data)[row] = row % 3 == 0;
    if (row % 3 == 0) copy(poisoned(x.dtype, {x.shape[1]}, x.device), x[row]);
  }
  return skip.to(x.device);
}

LayerSpec shard_of(LayerSpec whole, Rank rank) {
  keep_experts(whole.experts, experts_of(rank, whole.experts.num_experts()));
  return whole;
}

}  // namespace moefuse::test
