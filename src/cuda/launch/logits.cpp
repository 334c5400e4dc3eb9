#include "cuda/launch/logits.h"

#include "cuda/launch/arguments.h"

namespace moefuse::cuda {

// So few tokens are bound by how fast a block can read its router weights, so more blocks share.
constexpr int kFewTokens = 4;
static_assert(kFewTokens <= 2 * kFewestTileExperts,
              "a narrow tile holds two tokens for each expert");

LogitsPlanner::LogitsPlanner(int device, const Target& target, const RouterConfig& config,
                             const Matrix& weight)
    : config_(config),
      device_(device),
      multiprocessors_(target.multiprocessors),
      has_wgmma_(target.is_hopper() && config.input.is_aligned_bf16()) {
  if (!config.input.has_router() || !has_wgmma_) return;
  const int experts = config.routing.num_experts;
  small_weight_map_ = map_of(weight, experts, tile_of(LogitsMethod::kSmallWgmma).experts);
  large_weight_map_ = map_of(weight, experts, tile_of(LogitsMethod::kLargeWgmma).experts);
}

TensorMapBytes LogitsPlanner::map_of(const Matrix& matrix, int rows, int box_rows) const {
  return box_map({.data = matrix.data,
                  .dtype = DType::kBF16,
                  .device = Device::cuda(device_),
                  .shape = {rows, config_.input.router_width},
                  .strides = {matrix.row_stride, 1}},
                 box_rows);
}

// Smaller tiles finish sooner while they all run at once, and move more bytes after that.
LogitsMethod LogitsPlanner::method_for(int tokens) const {
  using enum LogitsMethod;
  const auto rounds = [&](LogitsMethod method) {
    return ceil_div(tile_of(method).count(tokens, config_.routing.num_experts), multiprocessors_);
  };
  if (rounds(kSmallMma) <= 1) return kSmallMma;
  if (has_wgmma_) return rounds(kSmallWgmma) <= 1 ? kSmallWgmma : kLargeWgmma;
  return config_.input.is_aligned_bf16() && rounds(kLargeMma) > 3 ? kRingMma : kLargeMma;
}

void LogitsPlanner::plan(LayerParams& params) const {
  if (!config_.input.has_router()) return;
  const int experts = config_.routing.num_experts;
  params.logits_method = method_for(params.tokens);
  LogitsTile tile = tile_of(params.logits_method);
  while (params.tokens <= kFewTokens && params.logits_method == LogitsMethod::kSmallMma &&
         tile.experts > kFewestTileExperts &&
         2 * ceil_div(experts, tile.experts) < multiprocessors_) {
    tile.experts /= 2;
  }
  params.logits_tile_experts = tile.experts;
  params.logits_tiles = tile.count(params.tokens, experts);
  if (!is_on_wgmma(params.logits_method)) return;
  params.router_input_map = map_of(params.router_input, params.tokens, tile.tokens);
  params.router_weight_map =
      params.logits_method == LogitsMethod::kSmallWgmma ? small_weight_map_ : large_weight_map_;
}

}  // namespace moefuse::cuda
