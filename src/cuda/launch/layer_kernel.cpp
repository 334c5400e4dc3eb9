#include "cuda/launch/layer_kernel.h"

#include <algorithm>
#include <limits>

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
// While the router GEMM sums this many columns, the memory delivers about a step for each block.
constexpr int kColumnsPerWarmStep = 900;
// More would leave L2 before they are used.
constexpr int kMostWarmSteps = 8;
// With fewer items than this, the blocks would end too far apart.
constexpr int kFewestItemsPerBlock = 6;
constexpr std::uint16_t kAllMultiprocessors = std::numeric_limits<std::uint16_t>::max();

// As if each slot had an expert of its own.
int count_gate_up_tiles(const ExpertsConfig& experts, int slots) {
  return slots * gate_up_panels_of(experts.routed) + gate_up_panels_of(experts.shared);
}

// Whether x lies just as its copy in the workspace would. `out` may still be x, since the combine
// starts after the last gather.
bool can_gather_from_x(const KernelConfig& config, const Matrix& x) {
  const ExpertsConfig& experts = config.experts;
  return experts.routed.kind.rows == RowForm::kBf16 && experts.shared.kind.rows == RowForm::kBf16 &&
         experts.peers.ranks == 0 && config.input.x == DType::kBF16 && config.input.aligned &&
         experts.hidden % kGroupValues == 0 && x.row_stride == experts.hidden;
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

  params.converts_x = !can_gather_from_x(config_, params.x);
  if (!params.converts_x) {
    for (BankBuffers& bank : params.workspace.banks)
      bank.input.values = static_cast<std::uint8_t*>(params.x.data);
    if (!config_.input.has_shared_gate()) params.input_items = 0;
  }
  params.prepare_items = params.logits_tiles + params.input_items;

  // The peers are taken to bring as many tokens.
  const int ranks = config_.experts.peers.ranks;
  const int slots = params.tokens * config_.routing.top_k * larger(ranks, 1);
  const int experts = config_.routing.num_experts;
  const bool has_many = slots > kNarrowTileSlotsPerExpert * experts;
  const bool has_one_tile_each = slots <= kOneTileSlotsPerExpert * experts;
  // Pairs read each weight from L2 once for both. Expanding MXFP4 to FP8 takes so long that a pair
  // only waits for its fuller tile.
  const bool shares = has_many && config_.experts.routed.kind.rows != RowForm::kFp8ForNibbles;
  params.paired = is_hopper_ && shares && multiprocessors_ > 1;
  // With more, the activations fill L2, and streamed lines leave it before they are used. A line of
  // 4-bit weights serves several long steps, so it lasts only where the weights hardly fill L2.
  const auto streams = [&](const BankConfig& bank) {
    return has_one_tile_each && (!is_for_nibbles(bank.kind.rows) || params.tokens <= 2);
  };
  params.streams_weights[kRoutedBank] = streams(config_.experts.routed);
  params.streams_weights[kSharedBank] = streams(config_.experts.shared);
  // Where an expert has one tile, a pair has nothing to share unless that is cut in two.
  if (has_many && has_one_tile_each && params.swap_limit > 0 &&
      config_.experts.routed.kind.rows == RowForm::kFp8) {
    params.tile_tokens = kMaxSwappedTokens;
  }
  if (!is_hopper_) params.tile_tokens = kMaxSwappedTokens;
  params.down_run = 1;
  params.early_multiprocessors = kAllMultiprocessors;
  if (ranks > 0) return;
  if (slots <= kMaxNarrowTokens) plan_splits(params, slots);
  if (params.tokens <= kMaxNarrowTokens) plan_first_claims(params, slots);
  plan_runs(params, slots);
  if (!has_many && slots >= kBusySlotsPerExpert * experts) {
    params.warm_steps = smaller(ceil_div(hidden, kColumnsPerWarmStep), kMostWarmSteps);
  }
  // Outputs that do not fit in L2 have been written to memory already.
  params.discards_outputs = params.tokens > self_routed_tokens(config_.routing.top_k) &&
                            std::int64_t{2} * slots * hidden < l2_bytes_;
}

// Blocks that would be idle share the tiles.
void LayerKernel::plan_splits(LayerParams& params, int slots) const {
  const ExpertsConfig& experts = config_.experts;
  const int gate_up_tiles = count_gate_up_tiles(experts, slots);
  const int down_tiles =
      (slots + (experts.shared.width > 0 ? 1 : 0)) * ceil_div(experts.hidden, kPanelRows);
  const auto splits_for = [&](int tiles, int most) {
    int splits = 0;
    while (splits < most && (2 * tiles << splits) <= multiprocessors_) ++splits;
    return splits;
  };
  if (experts.may_split_rows()) {
    // Expanding weights takes longer than reading them.
    params.gate_up_splits = splits_for(gate_up_tiles, 2);
    params.down_splits = splits_for(down_tiles, 1);
  } else if (is_hopper_ && may_split_halves(experts, config_.routing.top_k) &&
             (params.swap_limit > 0 || experts.routed.kind.rows != RowForm::kFp8)) {
    // One multiprocessor can take in no more than a thirtieth of what the memory delivers.
    params.gate_up_splits = splits_for(gate_up_tiles, 1);
  }
  params.paired |= is_hopper_ && params.gate_up_splits + params.down_splits > 0;
}

// As many blocks claim early as will find a gate/up tile. No expert has two token tiles.
void LayerKernel::plan_first_claims(LayerParams& params, int slots) const {
  const ExpertsConfig& experts = config_.experts;
  const int ids = config_.routing.num_experts;
  const int experts_used = ceil_div(smaller(slots, ids) * experts.num_experts, ids);
  const int blocks = count_gate_up_tiles(experts, experts_used) << params.gate_up_splits;
  if (blocks < multiprocessors_) params.early_multiprocessors = static_cast<std::uint16_t>(blocks);
}

void LayerKernel::plan_runs(LayerParams& params, int slots) const {
  const ExpertsConfig& experts = config_.experts;
  const int ids = config_.routing.num_experts;
  const int panels = ceil_div(experts.hidden, kPanelRows);
  const int token_tiles = larger(smaller(slots, ids), slots / params.tile_tokens);
  // With an expert map, only a share of the ids have their experts here.
  const std::int64_t tiles = std::int64_t{token_tiles} * panels * experts.num_experts / ids;
  const int longest = static_cast<int>(std::min<std::int64_t>(
      longest_run(experts), tiles / (kFewestItemsPerBlock * multiprocessors_)));
  if (longest <= 1 || params.down_splits > 0) return;
  const int share = params.paired ? ceil_div(panels, 2) : panels;
  params.down_run = ceil_div(share, ceil_div(share, longest));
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
