#include "cuda/launch/call.h"

#include <cstdlib>

#include "core/fail.h"
#include "cuda/launch/backend.h"

namespace moefuse::cuda {
namespace {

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

LayerParams constant_params(const Router& router) {
  LayerParams params{};
  params.router_weight = matrix_of(router.weight);
  params.logit_bias = matrix_of(router.logit_bias);
  params.shared_gate = matrix_of(router.shared_gate);
  params.source.selection_bias = matrix_of(router.selection_bias);
  params.source.expert_scale = matrix_of(router.expert_scale);
  return params;
}

LayerParams constant_params(const LayerParts& parts, const Target& target) {
  if (const auto reason = why_unsupported(parts)) throw ArgumentError(*reason);
  LayerParams params = parts.router ? constant_params(*parts.router) : LayerParams{};
  choose_orientation(params);
  params.expert_map = static_cast<const std::int32_t*>(matrix_of(parts.routed.expert_map).data);
  params.banks[kRoutedBank] = bank_weights(parts.routed, target.is_hopper());
  if (parts.shared) params.banks[kSharedBank] = bank_weights(*parts.shared, target.is_hopper());
  return params;
}

Matrix Launch::rows_of(const Tensor& tensor) const {
  Matrix matrix = matrix_of(tensor);
  matrix.data =
      static_cast<char*>(matrix.data) + first_token * tensor.strides[0] * size_of(tensor.dtype);
  return matrix;
}

void Launch::add_router(const Router& router, const Tensor& x, const Extras& extras) {
  ChoiceSource& source = params.source;
  if (extras.logits) {
    source.logits = rows_of(*extras.logits);
  } else {
    params.router_input = rows_of(extras.router_input ? *extras.router_input : x);
    source.logits = {params.workspace.logits, router.routing.num_experts, DType::kF32};
  }
  if (extras.skip) source.skip = static_cast<std::uint8_t*>(rows_of(*extras.skip).data);
  if (extras.bias_rows && router.selection_bias) {
    source.bias_rows = {rows_of(*extras.bias_rows), router.selection_bias->shape[0]};
  }
  if (extras.replay) {
    source.ids = rows_of(*extras.replay);
  } else if (extras.token_ids && router.expert_table) {
    source.ids = matrix_of(*router.expert_table);
    source.id_rows = {rows_of(*extras.token_ids), router.expert_table->shape[0]};
  }
  if (extras.record) add_record(*extras.record);
  if (extras.counts) source.counts = static_cast<std::uint64_t*>(extras.counts->data);
}

void Launch::add_choice(const Choice& choice, const Extras& extras) {
  params.source.ids = rows_of(choice.ids);
  params.source.weights = rows_of(choice.weights);
  if (extras.skip) params.source.skip = static_cast<std::uint8_t*>(rows_of(*extras.skip).data);
}

void Launch::add_record(const Choice& record) {
  params.source.recorded_ids = rows_of(record.ids);
  params.source.recorded_weights = rows_of(record.weights);
}

void Launch::add_experts(const Tensor& x, const Tensor& out) {
  params.x = rows_of(x);
  params.out = rows_of(out);
  params.out_is_aligned = has_aligned_rows(out);
}

}  // namespace moefuse::cuda
