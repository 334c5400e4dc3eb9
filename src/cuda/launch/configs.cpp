#include "cuda/launch/configs.h"

#include "cuda/launch/arguments.h"

namespace moefuse::cuda {
namespace {

ActivationConfig activation_config(const Activation& activation) {
  return {.formula = activation.kind,
          .swiglu = {.alpha = activation.alpha,
                     .up_bias = activation.up_bias,
                     .has_clamp = activation.clamp.has_value(),
                     .clamp = activation.clamp.value_or(0.0F),
                     .clamp_after = activation.clamp_after},
          .gate_cap = activation.gate_cap.value_or(0.0F),
          .up_cap = activation.up_cap.value_or(0.0F)};
}

BankConfig bank_config(const Bank& bank) {
  const auto config_of = [&](const Projection& projection, WeightLayout transposed) {
    return ProjectionConfig{
        .layout = is_transposed(projection.weights) ? transposed : WeightLayout::kRows,
        .scale = matrix_of(projection.scales).dtype,
        .scales_whole_rows =
            row_form(bank) == RowForm::kFp8 && projection.block->rows < kScaleBlock,
        .scales_each_row = is_for_nibbles(row_form(bank)) && projection.block->rows == 1};
  };
  return {.width = bank.expert_width(),
          .kind = {.weights = bank.up.weights.dtype,
                   .rows = row_form(bank),
                   .gate_up = bank.interleaved
                                  ? config_of(*bank.interleaved, WeightLayout::kPairedColumns)
                                  : config_of(bank.up, WeightLayout::kColumns),
                   .down = config_of(bank.down, WeightLayout::kColumns),
                   .activation = activation_config(bank.activation),
                   .weight_on_input = bank.weight_on_input,
                   .has_zero_points = bank.up.zero_points.has_value()}};
}

bool has_bias(const Bank& bank) { return bank.gate.bias || bank.up.bias || bank.down.bias; }

}  // namespace

CallKind CallKind::of(const Tensor& x, const Extras& extras, int top_k) {
  const Tensor& router_input = extras.router_input ? *extras.router_input : x;
  return {x.dtype, router_input.dtype, top_k,
          has_aligned_rows(x) && has_aligned_rows(router_input)};
}

LayerParts for_target(LayerParts parts, const Target& target) {
  parts.routed.precise |= !target.is_hopper();
  if (parts.shared) parts.shared->precise |= !target.is_hopper();
  return parts;
}

RowForm row_form(const Bank& bank) {
  const bool has_nibbles = values_per_element(bank.up.weights.dtype) == 2;
  if (bank.takes_fp8_activations()) return has_nibbles ? RowForm::kFp8ForNibbles : RowForm::kFp8;
  if (!bank.up.format().is_quantised()) return RowForm::kBf16;
  return has_nibbles ? RowForm::kBf16ForNibbles : RowForm::kBf16ForBytes;
}

RouterConfig router_config(const Router& router, CallKind call) {
  const Tensor weight = router.weight.value_or(Tensor{.dtype = DType::kBF16});
  const Tensor shared_gate = router.shared_gate.value_or(Tensor{});
  return {{.x = call.x,
           .router_width = static_cast<int>(weight.shape[1]),
           .router_input = router.weight ? call.router_input : DType::kBF16,
           .router_weight = weight.dtype,
           .has_logit_bias = router.logit_bias.has_value(),
           .logit_bias = matrix_of(router.logit_bias).dtype,
           .shared_gate = shared_gate.dtype,
           .shared_gate_width = static_cast<int>(shared_gate.shape[1]),
           .aligned = call.aligned && has_aligned_rows(weight) && has_aligned_rows(shared_gate)},
          {router.routing, router.weight ? Logits::kOwn : Logits::kGiven,
           router.selection_bias.has_value()}};
}

RouterConfig given_choice_config(int num_ids, CallKind call) {
  RouterConfig config = router_config(Router({.routing = {num_ids, call.top_k}}), call);
  config.routing.logits = Logits::kNone;
  return config;
}

KernelConfig kernel_config(const LayerParts& parts, CallKind call) {
  const Bank& bank = parts.routed;
  const BankConfig routed = bank_config(bank);
  return {
      parts.router ? router_config(*parts.router, call) : given_choice_config(bank.num_ids, call),
      {.hidden = bank.hidden_width(),
       .num_experts = bank.num_experts(),
       .first_identity = bank.num_ids - bank.identity_experts,
       .routed = routed,
       .shared = parts.shared ? bank_config(*parts.shared) : BankConfig{0, routed.kind},
       .has_bias = has_bias(bank) || (parts.shared && has_bias(*parts.shared)),
       .has_expert_map = bank.expert_map.has_value(),
       .output_scale = bank.output_scale,
       .peers = {}}};
}

}  // namespace moefuse::cuda
