#include "cuda/launch/layer_kernel.h"

#include "cuda/launch/configs.h"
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
// If each slot has an expert of its own.
int tiles_in_smaller_phase(const ExpertsConfig& config, int slots) {
  const int experts = slots + (config.shared.width > 0 ? 1 : 0);
  return smaller(slots * gate_up_panels_of(config.routed) + gate_up_panels_of(config.shared),
                 experts * ceil_div(config.hidden, kPanelRows));
}

}  // namespace

LayerKernel::LayerKernel(int device, const Target& target, const KernelConfig& config,
                         const Matrix& router_weight)
    : logits_(device, target, config, router_weight),
      config_(config),
      chunk_tokens_(max_chunk_tokens(config)),
      multiprocessors_(target.multiprocessors),
      is_hopper_(target.is_hopper()),
      l2_bytes_(device_info(device).l2_bytes),
      kernel_(device, compile(layer_program(config, target)).cubin, "moefuse_layer",
              target.shared_bytes, is_hopper_) {}

void LayerKernel::plan_experts(LayerParams& params) const {
  const int hidden = config_.experts.hidden;
  const int groups = params.tokens * ceil_div(hidden, kGroupValues);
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
  params.paired = is_hopper_ && (has_many || params.tokens == 1) && multiprocessors_ > 1;
  // With more, the activations fill L2, and streamed lines leave it before they are used.
  params.streams_weights = has_one_tile_each;
  // Where an expert has one tile, a pair has nothing to share unless that is cut in two.
  if (has_many && has_one_tile_each && params.swap_limit > 0 &&
      config_.experts.routed.kind.rows == RowForm::kFp8) {
    params.tile_tokens = kMaxSwappedTokens;
  }
  if (!is_hopper_) params.tile_tokens = kMaxSwappedTokens;
  if (ranks > 0) return;
  // Expanding weights takes longer than reading them, so blocks that would be idle share it.
  params.splits_tiles = config_.experts.may_split_tiles() && slots <= kMaxNarrowTokens &&
                        2 * tiles_in_smaller_phase(config_.experts, slots) <= multiprocessors_;
  params.paired |= is_hopper_ && params.splits_tiles;
  params.warm_steps = !has_many && slots >= kBusySlotsPerExpert * experts ? kWarmSteps : 0;
  // Outputs that do not fit in L2 have been written to memory already.
  params.discards_outputs = params.tokens > self_routed_tokens(config_.routing.top_k) &&
                            std::int64_t{2} * slots * hidden < l2_bytes_;
}

void LayerKernel::run(LayerParams& params, Stream stream) const {
  logits_.plan(params);
  plan_experts(params);
  const unsigned cluster_blocks = params.paired ? 2 : 1;
  kernel_.launch(
      {multiprocessors_ / cluster_blocks * cluster_blocks, kLayerThreads, cluster_blocks}, &params,
      stream);
}

}  // namespace moefuse::cuda
