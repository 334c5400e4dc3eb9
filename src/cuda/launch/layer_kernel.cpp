#include "cuda/launch/layer_kernel.h"

#include "cuda/launch/arguments.h"
#include "cuda/launch/programs.h"
#include "cuda/launch/workspace.h"

namespace moefuse::cuda {
namespace {

// If the routing is even, then up to these means most experts fit one tile of 64 tokens, and nearly
// all fit one of 128.
constexpr int kNarrowTileSlotsPerExpert = 56;
constexpr int kOneTileSlotsPerExpert = 104;
// From this mean on, 98% of the experts have a token if the routing is even.
constexpr int kBusySlotsPerExpert = 4;
// About as much as the memory delivers while the tokens are being routed.
constexpr int kWarmSteps = 4;
// So few tokens are bound by how fast a block can read its router weights, so more blocks share.
constexpr int kFewTokens = 4;
static_assert(kFewTokens <= 2 * kFewestTileExperts,
              "a narrow tile holds two tokens for each expert");

LaunchShape shape_of(int blocks, int warps) {
  return {static_cast<unsigned>(blocks), static_cast<unsigned>(warps * kWarpSize)};
}

// If each slot has an expert of its own.
int tiles_in_smaller_phase(const ExpertsConfig& config, int slots) {
  const int experts = slots + (config.shared.width > 0 ? 1 : 0);
  return smaller(slots * gate_up_panels_of(config.routed) + gate_up_panels_of(config.shared),
                 experts * ceil_div(config.hidden, kPanelRows));
}

}  // namespace

LaunchShape route_shape(int tokens) { return shape_of(ceil_div(tokens, kRouteWarps), kRouteWarps); }

std::vector<Program> KernelConfig::programs() const {
  return {layer_program(input, routing, experts, patience), route_program(routing)};
}

LayerKernel::LayerKernel(int device, const KernelConfig& config, const Matrix& router_weight)
    : config_(config),
      device_(device),
      chunk_tokens_(max_chunk_tokens(config.routing, config.experts)),
      multiprocessors_(config.blocks > 0 ? config.blocks : device_info(device).multiprocessors),
      l2_bytes_(device_info(device).l2_bytes) {
  const std::vector<Binary> binaries = compile(config.programs());
  layer_ = Kernel(device, binaries[0].cubin, "moefuse_layer", kLayerSharedBytes);
  route_ = Kernel(device, binaries[1].cubin, "moefuse_route");
  if (!config.input.has_router() || !config.input.suits_wgmma()) return;
  const auto weight_map = [&](LogitsMethod method) {
    return router_map(router_weight, config.routing.num_experts, tile_of(method).experts);
  };
  small_weight_map_ = weight_map(LogitsMethod::kSmallWgmma);
  large_weight_map_ = weight_map(LogitsMethod::kLargeWgmma);
}

TensorMapBytes LayerKernel::router_map(const Matrix& matrix, int rows, int box_rows) const {
  return box_map({.data = matrix.data,
                  .dtype = DType::kBF16,
                  .device = Device::cuda(device_),
                  .shape = {rows, config_.input.router_width},
                  .strides = {matrix.row_stride, 1}},
                 box_rows);
}

// Smaller tiles finish sooner while they all run at once, and move more bytes after that.
LogitsMethod LayerKernel::logits_method(int tokens) const {
  using enum LogitsMethod;
  const auto runs_at_once = [&](LogitsMethod method) {
    return tile_of(method).count(tokens, config_.routing.num_experts) <= multiprocessors_;
  };
  if (runs_at_once(kSmallMma)) return kSmallMma;
  if (!config_.input.suits_wgmma()) return kLargeMma;
  return runs_at_once(kSmallWgmma) ? kSmallWgmma : kLargeWgmma;
}

void LayerKernel::plan_logits(LayerParams& params) const {
  const int experts = config_.routing.num_experts;
  params.logits_method = logits_method(params.router_tokens);
  LogitsTile tile = tile_of(params.logits_method);
  while (params.router_tokens <= kFewTokens && params.logits_method == LogitsMethod::kSmallMma &&
         tile.experts > kFewestTileExperts &&
         2 * ceil_div(experts, tile.experts) < multiprocessors_) {
    tile.experts /= 2;
  }
  params.logits_tile_experts = tile.experts;
  params.logits_tiles = tile.count(params.router_tokens, experts);
  if (!is_on_wgmma(params.logits_method)) return;
  params.router_input_map = router_map(params.router_input, params.router_tokens, tile.tokens);
  params.router_weight_map =
      params.logits_method == LogitsMethod::kSmallWgmma ? small_weight_map_ : large_weight_map_;
}

void LayerKernel::plan_experts(LayerParams& params) const {
  const int hidden = config_.experts.hidden;
  const int groups = larger(params.tokens, params.gate_tokens) * ceil_div(hidden, kGroupValues);
  // Two items for each block even out the load, and more would only cost claims.
  params.input_items =
      smaller(ceil_div(groups, kLayerWarps * kGroupsPerWarp), 2 * multiprocessors_);

  // The peers are taken to bring as many tokens.
  const int ranks = config_.experts.peers.ranks;
  const int slots = params.tokens * config_.routing.top_k * larger(ranks, 1);
  const int experts = config_.routing.num_experts;
  const bool has_many = slots > kNarrowTileSlotsPerExpert * experts;
  const bool has_one_tile_each = slots <= kOneTileSlotsPerExpert * experts;
  // Pairs read each weight from L2 once for both. With one token they share nothing, but measure up
  // to 1 us faster.
  params.paired = (has_many || params.tokens == 1) && multiprocessors_ > 1;
  // With more, the activations fill L2, and streamed lines leave it before they are used.
  params.streams_weights = has_one_tile_each;
  // Where an expert has one tile, a pair has nothing to share unless that is cut in two.
  if (has_many && has_one_tile_each && params.swap_limit > 0 &&
      config_.experts.routed.kind.rows == RowForm::kFp8) {
    params.tile_tokens = kMaxSwappedTokens;
  }
  if (ranks > 0) return;
  // Expanding weights takes longer than reading them, so blocks that would be idle share it.
  params.splits_tiles = config_.experts.may_split_tiles() && slots <= kMaxNarrowTokens &&
                        2 * tiles_in_smaller_phase(config_.experts, slots) <= multiprocessors_;
  params.paired |= params.splits_tiles;
  params.warm_steps = !has_many && slots >= kBusySlotsPerExpert * experts ? kWarmSteps : 0;
  // Outputs that do not fit in L2 have been written to memory already.
  params.discards_outputs =
      params.tokens > kMaxSelfRoutedTokens && std::int64_t{2} * slots * hidden < l2_bytes_;
}

void LayerKernel::run(LayerParams& params, Stream stream) const {
  if (config_.input.has_router()) plan_logits(params);
  plan_experts(params);
  LaunchShape shape = shape_of(multiprocessors_, kLayerWarps);
  shape.cluster_blocks = params.paired ? 2 : 1;
  shape.blocks -= shape.blocks % shape.cluster_blocks;
  layer_.launch(shape, &params, stream);
}

void LayerKernel::route(const RouteParams& params, Stream stream) const {
  route_.launch(route_shape(params.tokens), &params, stream);
}

}  // namespace moefuse::cuda
