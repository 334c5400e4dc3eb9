#include "cuda/launch/call.h"

#include <cstdlib>

#include "core/fail.h"
#include "cuda/launch/backend.h"
#include "cuda/launch/configs.h"

namespace moefuse::cuda {
namespace {

RoutingConfig routing_of(const LayerSpec& spec, int top_k) {
  if (spec.routing.num_experts == 0) return given_routing_config(spec.experts.num_ids(), top_k);
  return routing_config(spec.routing, spec.has_router_weight() ? Logits::kOwn : Logits::kGiven,
                        spec.selection_bias.has_value());
}

// Left alone, the kernel swaps the operands of every FP8 tile that is narrow enough.
void choose_orientation(LayerParams& params) {
  const char* const variable = std::getenv("MOEFUSE_SWAP_AB");
  const std::string_view forced = variable == nullptr ? "" : variable;
  if (!forced.empty() && forced != "0" && forced != "1") {
    fail("MOEFUSE_SWAP_AB: expected 0, 1 or nothing, got '{}'", forced);
  }
  params.tile_tokens = forced == "1" ? kMaxSwappedTokens : kTileTokens;
  params.swap_limit = forced == "0" ? 0 : kMaxSwappedTokens;
}

}  // namespace

CallKind CallKind::of(const Tensor& x, const Extras& extras, int top_k) {
  const Tensor& router_input = extras.router_input ? *extras.router_input : x;
  return {x.dtype, router_input.dtype, top_k,
          has_aligned_rows(x) && has_aligned_rows(router_input)};
}

KernelConfig kernel_config(const LayerSpec& spec, CallKind call) {
  const bool has_router = spec.has_router_weight();
  return {
      .input = {.x = element_of(call.x),
                .router_width = has_router ? spec.router_width() : 0,
                .router_input = has_router ? element_of(call.router_input) : Element::kBF16,
                .router_weight = has_router ? element_of(spec.router_weight.dtype) : Element::kBF16,
                .has_logit_bias = spec.logit_bias.has_value(),
                .logit_bias = matrix_of(spec.logit_bias).element,
                .shared_gate = matrix_of(spec.shared_gate).element,
                .aligned = call.aligned && has_aligned_rows(spec.router_weight) &&
                           (!spec.shared_gate || has_aligned_rows(*spec.shared_gate))},
      .routing = routing_of(spec, call.top_k),
      .experts = experts_config(spec)};
}

LayerParams constant_params(const LayerSpec& spec) {
  if (const auto reason = why_unsupported(spec)) throw ArgumentError(*reason);
  LayerParams params{};
  choose_orientation(params);
  params.router_weight = matrix_of(spec.router_weight);
  params.logit_bias = matrix_of(spec.logit_bias);
  params.shared_gate = matrix_of(spec.shared_gate);
  params.source.selection_bias = matrix_of(spec.selection_bias);
  params.source.expert_scale = matrix_of(spec.expert_scale);
  params.expert_map = static_cast<const std::int32_t*>(matrix_of(spec.experts.expert_map).data);
  params.banks[kRoutedBank] = bank_weights(spec.experts);
  if (spec.shared) params.banks[kSharedBank] = bank_weights(*spec.shared);
  return params;
}

Matrix Launch::rows_of(const Tensor& tensor) const {
  Matrix matrix = matrix_of(tensor);
  matrix.data =
      static_cast<char*>(matrix.data) + first_token * tensor.strides[0] * size_of(tensor.dtype);
  return matrix;
}

void Launch::add_router(const LayerSpec& spec, const Tensor& x, const Extras& extras) {
  ChoiceSource& source = params.source;
  if (extras.logits) {
    source.logits = rows_of(*extras.logits);
  } else {
    params.router_input = rows_of(extras.router_input ? *extras.router_input : x);
    params.router_tokens = tokens;
    source.logits = {params.workspace.logits, spec.routing.num_experts, Element::kF32};
  }
  add_skip(extras);
  if (extras.bias_rows && spec.selection_bias) {
    source.bias_rows = {rows_of(*extras.bias_rows), spec.selection_bias->shape[0]};
  }
  if (extras.replay) {
    source.ids = rows_of(*extras.replay);
  } else if (extras.token_ids && spec.expert_table) {
    source.ids = matrix_of(*spec.expert_table);
    source.id_rows = {rows_of(*extras.token_ids), spec.expert_table->shape[0]};
  }
  if (extras.record) add_record(*extras.record);
  if (extras.counts) source.counts = static_cast<std::uint64_t*>(extras.counts->data);
}

void Launch::add_choice(const Choice& choice) {
  params.source.ids = rows_of(choice.ids);
  params.source.weights = rows_of(choice.weights);
}

void Launch::add_skip(const Extras& extras) {
  if (extras.skip) params.source.skip = static_cast<std::uint8_t*>(extras.skip->data) + first_token;
}

void Launch::add_record(const Choice& record) {
  params.source.recorded_ids = rows_of(record.ids);
  params.source.recorded_weights = rows_of(record.weights);
}

void Launch::add_experts(const Tensor& x, const Tensor& out) {
  params.x = rows_of(x);
  params.tokens = params.gate_tokens = tokens;
  params.out = rows_of(out);
  params.out_is_aligned = has_aligned_rows(out);
}

}  // namespace moefuse::cuda
