#include "cuda/launch/configs.h"

#include "core/fail.h"
#include "core/layout.h"

namespace moefuse::cuda {
namespace {

ScoreKind score_kind(Score score) {
  if (score == Score::kSigmoid) return ScoreKind::kSigmoid;
  return score == Score::kSqrtSoftplus ? ScoreKind::kSqrtSoftplus : ScoreKind::kSoftmax;
}

Formula formula_of(ActivationKind kind) {
  switch (kind) {
    case ActivationKind::kSwiGlu:
      break;
    case ActivationKind::kGeGlu:
      return Formula::kGeGlu;
    case ActivationKind::kGeGluTanh:
      return Formula::kGeGluTanh;
    case ActivationKind::kRelu2:
      return Formula::kRelu2;
    case ActivationKind::kSitu:
      return Formula::kSitu;
  }
  return Formula::kSwiGlu;
}

ActivationConfig activation_config(const Activation& activation) {
  return {.formula = formula_of(activation.kind),
          .swiglu = {.alpha = activation.alpha,
                     .up_bias = activation.up_bias,
                     .has_clamp = activation.clamp.has_value(),
                     .clamp = activation.clamp.value_or(0.0F),
                     .clamp_after = activation.clamp_after},
          .gate_cap = activation.gate_cap.value_or(0.0F),
          .up_cap = activation.up_cap.value_or(0.0F)};
}

BankConfig bank_config(const ExpertsSpec& experts) {
  const auto projection = [&](const Tensor& weights, bool interleaved,
                              const std::optional<Tensor>& scales,
                              const std::optional<ScaleBlock>& block) {
    const WeightLayout columns =
        interleaved ? WeightLayout::kPairedColumns : WeightLayout::kColumns;
    return ProjectionConfig{
        .layout = is_transposed(weights) ? columns : WeightLayout::kRows,
        .scale = scales ? element_of(scales->dtype) : Element::kF32,
        .scales_whole_rows = block && block->rows < kScaleBlock && takes_fp8_activations(experts)};
  };
  return {.width = experts.expert_width(),
          .kind = {.weights = element_of(experts.gate_up.dtype),
                   .rows = row_form(experts),
                   .gate_up = projection(experts.gate_up, experts.interleaved,
                                         experts.gate_up_scale, gate_up_block(experts)),
                   .down = projection(experts.down, false, experts.down_scale, down_block(experts)),
                   .activation = activation_config(experts.activation),
                   .weight_on_input = experts.weight_on_input}};
}

bool has_bias(const ExpertsSpec& experts) {
  return experts.gate_up_bias || experts.up_bias || experts.down_bias;
}

}  // namespace

Element element_of(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return Element::kF32;
    case DType::kF16:
      return Element::kF16;
    case DType::kBF16:
      return Element::kBF16;
    case DType::kI32:
      return Element::kI32;
    case DType::kI64:
      return Element::kI64;
    case DType::kF8E8M0:
      return Element::kE8M0;
    case DType::kF8E4M3:
      return Element::kE4M3;
    case DType::kF4E2M1x2:
      return Element::kE2M1;
    case DType::kI4x2:
      return Element::kInt4;
    default:
      fail("dtype: expected one that the GPU reads, got {}", to_string(dtype));
  }
}

RowForm row_form(const ExpertsSpec& experts) {
  if (takes_fp8_activations(experts)) return RowForm::kFp8;
  if (experts.gate_up.dtype == DType::kF8E4M3) return RowForm::kBf16ForBytes;
  return values_per_element(experts.gate_up.dtype) == 2 ? RowForm::kBf16ForNibbles : RowForm::kBf16;
}

RoutingConfig routing_config(const Routing& routing, Logits logits, bool has_selection_bias) {
  return {.num_experts = routing.num_experts,
          .top_k = routing.top_k,
          .logits = logits,
          .score = score_kind(routing.score),
          .has_selection_bias = has_selection_bias,
          .normalize = routing.normalize,
          .norm_min = routing.norm_min,
          .norm_eps = routing.norm_eps,
          .scale = routing.scale,
          .num_groups = routing.num_groups,
          .top_groups = routing.top_groups,
          .group_top = routing.group_top};
}

RoutingConfig given_routing_config(int num_experts, int top_k) {
  return routing_config({.num_experts = num_experts, .top_k = top_k}, Logits::kNone, false);
}

ExpertsConfig experts_config(const LayerSpec& spec) {
  const BankConfig routed = bank_config(spec.experts);
  const BankConfig shared = spec.shared ? bank_config(*spec.shared) : BankConfig{0, routed.kind};
  return {.hidden = spec.experts.hidden_width(),
          .num_experts = spec.experts.num_experts(),
          .first_identity = spec.experts.num_ids() - spec.experts.identity_experts,
          .routed = routed,
          .shared = shared,
          .has_bias = has_bias(spec.experts) || (spec.shared && has_bias(*spec.shared)),
          .has_shared_gate = spec.shared_gate.has_value(),
          .has_expert_map = spec.experts.expert_map.has_value(),
          .output_scale = spec.experts.output_scale,
          .peers = {}};
}

}  // namespace moefuse::cuda
