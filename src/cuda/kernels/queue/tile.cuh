// The unit of the experts' work, and what its bank's format makes of it. Needs `kExperts`.
#pragma once

#include "cuda/kernels/ptx/sync.cuh"
#include "cuda/kernels/queue/schedule.h"
#include "cuda/kernels/routing/choose.cuh"

namespace moefuse::cuda {

constexpr int kRanks = kExperts.peers.ranks;
constexpr bool kHasPeers = kRanks > 0;
constexpr bool kHasShared = kExperts.shared.width > 0;
constexpr int kHidden = kExperts.hidden;
constexpr int kDownPanels = ceil_div(kHidden, kPanelRows);

constexpr bool kHasRaggedTiles =
    (kHidden | kExperts.routed.width | kExperts.shared.width) % kHalfRows != 0;

constexpr int kRoutedGateUpPanels = gate_up_panels_of(kExperts.routed);
constexpr int kSharedGateUpPanels = gate_up_panels_of(kExperts.shared);
constexpr bool kMaySplitHalves = kIsHopper && may_split_halves(kExperts, kTopK);

// Without `setmaxnreg`, a math warp has registers for half as many sums.
constexpr int kMostTokens = kIsHopper ? kTileTokens : kMaxSwappedTokens;

// Up to 128 slots of one expert, times 256 rows of its weights. A fetch tile has only `panel`, its
// number, and `tokens`, the number of such tiles.
struct Tile {
  Phase phase;
  bool in_shared_bank;
  // Both blocks of the pair multiply these weights, so each loads one half for both.
  bool shares_weights;
  // Its expert has so few slots that a stage has room for two steps of packed weights.
  bool may_double_stages;
  // No other tile reads its weights from L2, so they may be the first to leave it.
  bool streams_weights;
  // The scheduler saw that its rows were in memory.
  bool input_is_ready;
  // Another block has half of its rows.
  bool is_split;
  uint8_t own_split_side;
  // A bit for each math warp whose rows this block has. In a quarter of a tile there are four.
  uint8_t warps;
  // It is the last of its item, so the block claims another as it ends.
  bool ends_item;
  // Counts the block's gate/up tiles, for the barriers of those that a pair splits into halves.
  uint8_t gate_up_number;
  // Counts all its tiles.
  uint32_t number;
  int expert;
  // Numbered through the bank.
  int token_tile;
  int panel;
  // Zero for a panel past the matrix's end, which only keeps step with its partner.
  int tokens;
  int slots[kMostTokens];
  // Each slot's row of x or of the intermediate. Entries past `tokens` are valid rows too, whose
  // products are never stored.
  uint32_t input_rows[kMostTokens];

  MOEFUSE_INLINE bool is_shared() const { return kHasShared && in_shared_bank; }
  MOEFUSE_INLINE bool is_down() const { return phase == Phase::kDown; }
  // Of a split tile: whether this block has each warp's upper rows (0) or its lower ones (1).
  MOEFUSE_INLINE int split_side() const { return kIsHopper ? rank_in_cluster() : own_split_side; }
  MOEFUSE_INLINE bool has_warp(int warp) const { return (warps >> warp) % 2 != 0; }
  MOEFUSE_INLINE int bank() const { return is_shared() ? kSharedBank : kRoutedBank; }
  MOEFUSE_INLINE int expert_width() const {
    return is_shared() ? kExperts.shared.width : kExperts.routed.width;
  }
  MOEFUSE_INLINE int gate_up_panels() const {
    return is_shared() ? kSharedGateUpPanels : kRoutedGateUpPanels;
  }
  // The sides of the matrix that it multiplies.
  MOEFUSE_INLINE int depth() const { return is_down() ? expert_width() : kHidden; }
  MOEFUSE_INLINE int weight_rows() const { return is_down() ? kHidden : expert_width(); }

  MOEFUSE_INLINE uint32_t* finished_gate_up(const LayerParams& params) const {
    return params.workspace.banks[bank()].finished_gate_up + token_tile;
  }
};

// The format of bank `kBank`, as constants and as functions of a tile that fold where they can.
template <int kBank>
struct BankFormat {
  static constexpr BankKind kKind = (kBank == kSharedBank ? kExperts.shared : kExperts.routed).kind;
  static constexpr DType kWeights = kKind.weights;
  static constexpr RowForm kRows = kKind.rows;
  static constexpr bool kHasGate = kKind.has_gate();
  // The tensor cores take FP8 as it is. All else is expanded to the tokens' width in registers.
  static constexpr bool kIsNative = kRows == RowForm::kFp8;
  static constexpr bool kIsPacked = kKind.is_packed();
  static constexpr bool kHasOneHalf = false;

  // One step's share of a weight row, of a half, and of the depth.
  static constexpr int kStepBytes = step_bytes(kRows);
  static constexpr int kHalfBytes = kHalfRows * kStepBytes;
  static constexpr int kTokenParts = kRows == RowForm::kBf16ForNibbles ? 2 : 1;
  static constexpr int kStepDepth = is_fp8(kRows) ? kGroupValues : kTokenParts * 64;

  static MOEFUSE_INLINE int steps(const Tile& tile) {
    // Neither block of the pair has anything to multiply.
    if (tile.tokens == 0 && tile.shares_weights) return 1;
    return ceil_div(tile.depth(), kStepDepth);
  }

  // One step of packed weights in each stage would keep too few bytes in flight, and a quarter of
  // the math warps' instructions would go to changing stages.
  static MOEFUSE_INLINE int steps_per_stage(const Tile& tile) {
    return kIsPacked && tile.may_double_stages ? 2 : 1;
  }

  static MOEFUSE_INLINE WeightLayout layout(const Tile& tile) {
    return for_phase<kKind.gate_up.layout, kKind.down.layout>(tile);
  }
  static MOEFUSE_INLINE DType scale_dtype(const Tile& tile) {
    return for_phase<kKind.gate_up.scale, kKind.down.scale>(tile);
  }
  static MOEFUSE_INLINE bool scales_whole_rows(const Tile& tile) {
    return for_phase<kKind.gate_up.scales_whole_rows, kKind.down.scales_whole_rows>(tile);
  }

  static MOEFUSE_INLINE const MatrixWeights& matrix(const LayerParams& params, const Tile& tile,
                                                    int half) {
    return params.banks[tile.bank()].matrices[tile.is_down() ? kDownMatrix
                                              : kHasGate     ? half
                                                             : kUpMatrix];
  }
  static MOEFUSE_INLINE int first_row(const Tile& tile, int half) {
    return (kHasGate && !tile.is_down() ? tile.panel : tile.panel * kHalves + half) * kHalfRows;
  }

  // Where the scales of row `row` of a half start. A row past the end gets the last one's.
  static MOEFUSE_INLINE int64_t first_scale(const LayerParams& params, const Tile& tile, int half,
                                            int row) {
    const MatrixWeights& weights = matrix(params, tile, half);
    const int scale_row =
        min(first_row(tile, half) + row, tile.weight_rows() - 1) >> weights.scale_row_shift;
    return tile.expert * weights.scale_expert_stride + scale_row * weights.scale_row_stride;
  }
  static MOEFUSE_INLINE const char* scales(const LayerParams& params, const Tile& tile, int half,
                                           int row) {
    return static_cast<const char*>(matrix(params, tile, half).scales) +
           first_scale(params, tile, half, row) * bytes_of(scale_dtype(tile));
  }
  static MOEFUSE_INLINE const char* zero_points(const LayerParams& params, const Tile& tile,
                                                int half, int row) {
    return reinterpret_cast<const char*>(matrix(params, tile, half).zero_points) +
           first_scale(params, tile, half, row);
  }

 private:
  template <auto kGateUp, auto kDown>
  static MOEFUSE_INLINE auto for_phase(const Tile& tile) {
    return tile.is_down() ? kDown : kGateUp;
  }
};

// A block's share of a split FP8 or BF16 tile: the half that has its rank, with two steps in each
// stage.
struct OneHalf : BankFormat<kRoutedBank> {
  static constexpr bool kHasOneHalf = true;
  static MOEFUSE_INLINE int steps_per_stage(const Tile& /*tile*/) { return 2; }
};

// Calls `visit` with the tile's `BankFormat`. Banks of one kind share one copy of the code.
template <typename Visit>
MOEFUSE_INLINE void with_format(const Tile& tile, Visit visit) {
  if constexpr (kExperts.shared.kind != kExperts.routed.kind) {
    if (uniform(tile.is_shared())) return visit(BankFormat<kSharedBank>());
  }
  if constexpr (kMaySplitHalves) {
    if (uniform(tile.is_split)) return visit(OneHalf());
  }
  visit(BankFormat<kRoutedBank>());
}

}  // namespace moefuse::cuda
