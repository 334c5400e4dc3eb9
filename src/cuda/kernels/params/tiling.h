// How the work is cut up: the sizes that kernels share with the host that plans their launches.
#pragma once

#include "cuda/kernels/params/config.h"

namespace moefuse::cuda {

// A block's warps, by their roles in the tiles. The last two gather tokens.
constexpr int kMathWarps = 8;
constexpr int kSchedulerWarp = kMathWarps;
constexpr int kWeightWarp = kMathWarps + 1;
constexpr int kLayerWarps = kMathWarps + 4;
constexpr int kMathThreads = kMathWarps * kWarpSize;
constexpr int kGatherThreads = 2 * kWarpSize;
constexpr int kLayerThreads = kLayerWarps * kWarpSize;
constexpr int kRouteWarps = 4;

// Activations are stored in groups of this many, which in FP8 share a scale.
constexpr int kGroupValues = 128;
// A tile multiplies a panel of weights, which is two halves: gate and up rows of the same columns,
// or else adjacent rows of one matrix. So a half makes one group of each token's intermediate.
constexpr int kHalves = 2;
constexpr int kHalfRows = kGroupValues;
constexpr int kPanelRows = kHalves * kHalfRows;
constexpr int kTileTokens = 128;
// The widest FP8 tile that has its operands swapped, and the widest of all on mma.
constexpr int kMaxSwappedTokens = 64;
// Up to here, tiles of BF16 tokens have a loop of their own, and may be split and double their
// stages.
constexpr int kMaxNarrowTokens = 16;
// Activation scales travel in 16-byte vectors.
constexpr int kScalesPerVector = 4;
// Groups of x that one warp converts at once.
constexpr int kGroupsPerWarp = 16;

constexpr int group_bytes(RowForm form) { return is_fp8(form) ? kGroupValues : 2 * kGroupValues; }
constexpr int row_bytes(RowForm form, int width) {
  return ceil_div(width, kGroupValues) * group_bytes(form);
}
constexpr int scale_pitch(int width) {
  return round_up(ceil_div(width, kGroupValues), kScalesPerVector);
}

constexpr int gate_up_panels_of(const BankConfig& bank) {
  return ceil_div(bank.width, bank.kind.has_gate() ? kHalfRows : kPanelRows);
}

// Where wgmma reads the weights as they lie, one block of a pair may multiply the gate and the
// other the up rows. The kernel has that code only if one token's tiles leave half of an H100 idle.
constexpr bool may_split_halves(const ExpertsConfig& experts, int top_k) {
  const BankKind& kind = experts.routed.kind;
  return (kind.rows == RowForm::kFp8 || kind.lies_as_wgmma_reads()) && kind.has_gate() &&
         experts.shared.kind == kind && experts.peers.ranks == 0 &&
         top_k * gate_up_panels_of(experts.routed) <= 66;
}

// The most down tiles in an item of the queue. One of fewer than eight steps would take the
// scheduler longer than it takes the memory.
constexpr int longest_run(const ExpertsConfig& experts) {
  // A step of 16-bit weights is half as deep, for as many bytes.
  const int depth = experts.routed.kind.rows == RowForm::kBf16 ? kGroupValues / 2 : kGroupValues;
  return experts.peers.ranks > 0 ? 1 : larger(8 / ceil_div(experts.routed.width, depth), 1);
}

// What one step of a tile takes of each weight row. Packed weights that are expanded take half as
// much as the others, because their tokens are the wider operand.
constexpr int step_bytes(RowForm form) {
  return form == RowForm::kFp8 || form == RowForm::kBf16 ? 128 : 64;
}
// A box of transposed weights is this many values on each side.
constexpr int kColumnBoxSide = 64;

// Longer calls run in chunks. With this many tokens, the weights' traffic is small beside the
// arithmetic.
constexpr int kMaxChunkTokens = 16384;
// Up to this many tokens, every block routes them all for itself, which is quicker than sharing
// them out and waiting for each other.
constexpr int self_routed_tokens(int top_k) { return smaller(24, 288 / top_k); }
// Counters that many blocks add to get a 32-byte sector each.
constexpr int kCounterStride = 8;

// The first two take any format, and the others aligned BF16. The third is for GPUs without wgmma.
enum class LogitsMethod : uint8_t { kSmallMma, kLargeMma, kRingMma, kSmallWgmma, kLargeWgmma };

constexpr bool is_on_wgmma(LogitsMethod method) { return method >= LogitsMethod::kSmallWgmma; }

// One block's share of the router GEMM.
struct LogitsTile {
  int tokens;
  int experts;

  constexpr int count(int all_tokens, int all_experts) const {
    return ceil_div(all_tokens, tokens) * ceil_div(all_experts, experts);
  }
};

constexpr LogitsTile tile_of(LogitsMethod method) {
  if (method == LogitsMethod::kSmallMma) return {16, 8};
  if (method == LogitsMethod::kLargeMma) return {32, 32};
  if (method == LogitsMethod::kRingMma) return {96, 128};
  return method == LogitsMethod::kSmallWgmma ? LogitsTile{64, 32} : LogitsTile{128, 128};
}

// The host may narrow the smallest tile to this.
constexpr int kFewestTileExperts = 2;

// The router GEMM sums runs of this many products from zero, then adds the runs in order. Every
// method keeps to that, and so gives the same bits.
constexpr int kLogitsRun = 256;

}  // namespace moefuse::cuda
