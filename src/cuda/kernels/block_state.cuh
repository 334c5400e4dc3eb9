// What the warps of one block of the expert kernel share. Needs `kRouting` and `kExperts`.
#pragma once

#include "cuda/kernels/choose.cuh"
#include "cuda/kernels/copy.cuh"
#include "cuda/kernels/schedule.h"
#include "cuda/kernels/wgmma.cuh"

namespace moefuse::cuda {

// Warps 0 to 7 multiply. The third warpgroup feeds them.
constexpr int kMathWarps = 2 * kWarpgroupWarps;
constexpr int kMathThreads = kMathWarps * kWarpSize;
constexpr int kSchedulerWarp = kMathWarps;
constexpr int kWeightWarp = kMathWarps + 1;
constexpr int kGatherThreads = 2 * kWarpSize;
constexpr int kFirstGatherThread = kExpertsThreads - kGatherThreads;
static_assert(kFirstGatherThread == (kWeightWarp + 1) * kWarpSize);

constexpr int kStages = 4;
// The tile being multiplied, and the next one, whose loads have begun.
constexpr int kTilesInFlight = 2;
// Tokens of a swapped tile that pass through shared memory at once to be quantised.
constexpr int kExchangeTokens = 16;

constexpr bool kHasShared = kExperts.shared.width > 0;
constexpr int kHidden = kExperts.hidden;
constexpr int kDownBlocks = ceil_div(kHidden, kTileWeightRows);

MOEFUSE_INLINE void sync_math_warps() { sync_threads<1, kMathThreads>(); }

// Up to 128 slots of one expert, times 256 rows of its weights.
struct Tile {
  Phase phase;
  bool in_shared_bank;
  // No other tile reads these weights.
  bool is_only_reader;
  // For a down tile: the scheduler saw that its gate/up tiles had finished.
  bool input_is_ready;
  int expert;
  // Numbered through the bank.
  int token_tile;
  int block;
  int tokens;
  int slots[kTileTokens];
  // Each slot's row of x or of the intermediate. Entries past `tokens` are valid rows too, whose
  // products are never stored.
  uint32_t input_rows[kTileTokens];

  MOEFUSE_INLINE bool is_shared() const { return kHasShared && in_shared_bank; }
  MOEFUSE_INLINE bool is_down() const { return phase == Phase::kDown; }
  MOEFUSE_INLINE int bank() const { return is_shared() ? kSharedBank : kRoutedBank; }
  MOEFUSE_INLINE int expert_width() const {
    return is_shared() ? kExperts.shared.width : kExperts.routed.width;
  }
  MOEFUSE_INLINE int gate_up_blocks() const { return ceil_div(expert_width(), kBlock); }
  MOEFUSE_INLINE int depth() const { return is_down() ? expert_width() : kHidden; }
  MOEFUSE_INLINE int depth_blocks() const { return ceil_div(depth(), kBlock); }

  MOEFUSE_INLINE int first_weight_row(int half) const {
    return is_down() ? (block * kHalves + half) * kBlock : half * expert_width() + block * kBlock;
  }
  MOEFUSE_INLINE const ProjectionWeights& weights(const ExpertsParams& params) const {
    return is_down() ? params.banks[bank()].down : params.banks[bank()].gate_up;
  }
  MOEFUSE_INLINE uint32_t* finished_gate_up(const ExpertsParams& params) const {
    return params.workspace.banks[bank()].finished_gate_up + token_tile;
  }
};

// A position in the ring of stages. Each role keeps its own, and they all take the same steps.
class Cursor {
 public:
  MOEFUSE_INLINE int stage() const { return step_ % kStages; }
  MOEFUSE_INLINE uint32_t lap() const { return step_ / kStages; }

  // A piece of four token scales arrives with the first of its steps, and has a ring of its own.
  // Each piece lasts at least one step, so `kStages` of them are enough.
  MOEFUSE_INLINE int scale_piece() const { return scale_ / kScalesPerPiece % kStages; }
  MOEFUSE_INLINE int scale_in_piece() const { return scale_ % kScalesPerPiece; }

  MOEFUSE_INLINE void advance() {
    ++step_;
    ++scale_;
  }
  MOEFUSE_INLINE void end_tile() { scale_ += -scale_ % kScalesPerPiece; }

 private:
  uint32_t step_ = 0;
  uint32_t scale_ = 0;
};

struct BlockState {
  SwizzledTile<kBlock> weights[kStages][kHalves];
  SwizzledTile<kTileTokens> tokens[kStages];
  alignas(16) float token_scales[kStages][kTileTokens][kScalesPerPiece];
  alignas(8) float weight_scales[kStages][kHalves];
  // The padding spreads a fragment's tokens over the banks.
  alignas(16) float exchange[kExchangeTokens][kBlock + 4];
  Tile tiles[kTilesInFlight];

  int expert_counts[kNumExperts];
  // Token tiles in this expert and all before it.
  uint16_t tiles_through[kNumExperts];
  int first_token;
  int first_position;
  int down_items;
  // Used when the block routes the tokens itself.
  int32_t ids[kMaxSelfRoutedTokens * kTopK];
  float routing_weights[kMaxSelfRoutedTokens * kTopK];

  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
  Barrier tile_posted[kTilesInFlight];
  Barrier tile_stored[kTilesInFlight];
  Barrier tile_wanted;
  Mailbox claimed_position;

  MOEFUSE_INLINE void init_barriers(int cluster_blocks) {
    for (Barrier& barrier : stage_full) barrier.init(1 + kHalves + kGatherThreads);
    for (Barrier& barrier : stage_empty) barrier.init(kMathWarps * cluster_blocks);
    for (Barrier& barrier : tile_posted) barrier.init(1);
    for (Barrier& barrier : tile_stored) barrier.init(kMathWarps);
    tile_wanted.init(cluster_blocks);
    claimed_position.init();
    fence_async_proxy();  // The barriers exist before the first box lands on them.
  }

  // The block's tile number `number`, once the scheduler has posted it.
  MOEFUSE_INLINE const Tile& wait_for_tile(uint32_t number) {
    tile_posted[number % kTilesInFlight].wait(number / kTilesInFlight);
    return tiles[number % kTilesInFlight];
  }

  MOEFUSE_INLINE void wait_until_empty(Cursor cursor) {
    stage_empty[cursor.stage()].wait(cursor.lap() - 1);
  }
};
static_assert(sizeof(BlockState) <= kExpertsSharedBytes);

MOEFUSE_INLINE int cluster_blocks(const ExpertsParams& params) { return params.paired ? 2 : 1; }

MOEFUSE_INLINE bool is_self_routed(const ExpertsParams& params) {
  return params.tokens <= kMaxSelfRoutedTokens;
}

}  // namespace moefuse::cuda
