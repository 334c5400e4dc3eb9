// What the warps of one block of the layer kernel share.
#pragma once

#include "cuda/kernels/peers/flags.cuh"
#include "cuda/kernels/ptx/copy.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "cuda/kernels/queue/tile.cuh"
#include "cuda/kernels/routing/choose.cuh"

namespace moefuse::cuda {

// Warps 0 to 7 multiply. The third warpgroup feeds them.
constexpr int kMathWarps = 2 * kWarpgroupWarps;
constexpr int kMathThreads = kMathWarps * kWarpSize;
constexpr int kSchedulerWarp = kMathWarps;
constexpr int kWeightWarp = kMathWarps + 1;
constexpr int kGatherThreads = 2 * kWarpSize;
static_assert((kWeightWarp + 1) * kWarpSize + kGatherThreads == kLayerThreads);

constexpr int kStages = 4;
constexpr int kMaxLogitsStages = 8;
// The tile being multiplied, and the next one, whose loads have begun.
constexpr int kTilesInFlight = 2;
// Tokens of a swapped tile that pass through shared memory at once on their way to be stored.
constexpr int kRelayTokens = 16;

MOEFUSE_INLINE void sync_math_warps() { sync_threads<1, kMathThreads>(); }

MOEFUSE_INLINE int cluster_blocks(const LayerParams& params) { return params.paired ? 2 : 1; }

MOEFUSE_INLINE bool splits_tiles(const LayerParams& params) {
  constexpr bool kMaySplit = kExperts.may_split_tiles();
  return kMaySplit && params.splits_tiles;
}

MOEFUSE_INLINE bool is_self_routed(const LayerParams& params) {
  return !kHasPeers && params.tokens <= kMaxSelfRoutedTokens;
}

MOEFUSE_INLINE bool has_weights(int id) { return id != kSkipped && id < kExperts.num_experts; }

MOEFUSE_INLINE uint32_t* fetched_rows(const Workspace& workspace, int expert) {
  return workspace.expert_counts + expert * kCounterStride + 1;
}

// One step's operands: the two halves of weights from the front, and the tokens at the back.
struct Stage {
  static constexpr int kTiles = 3;

  template <typename F>
  MOEFUSE_INLINE const SwizzledRows<kTileTokens>& tokens(int part = 0) const {
    static_assert(kHalves * F::kHalfBytes + F::kTokenParts * sizeof(tiles[0]) <= sizeof(tiles));
    return tiles[kTiles - F::kTokenParts + part];
  }

  SwizzledRows<kHalfRows> tiles[kTiles];
};

// A tile's last stage may not be full.
template <typename F>
MOEFUSE_INLINE int steps_in_stage(int steps_left, int steps_per_stage) {
  return F::kIsPacked ? min(steps_left, steps_per_stage) : 1;
}

// Where the tokens lie in a stage, in rows of 128 bytes. A stage of two steps has a tile of weights
// for each, and all their tokens in the last tile.
template <typename F>
struct TokenRows {
  MOEFUSE_INLINE explicit TokenRows(int steps_per_stage)
      : first((Stage::kTiles - (steps_per_stage > 1 ? 1 : F::kTokenParts)) * kTileTokens),
        per_part(steps_per_stage > 1 ? kMaxNarrowTokens : kTileTokens) {}

  MOEFUSE_INLINE uint32_t offset(int step_in_stage, int part) const {
    constexpr int kRowBytes = SwizzledRows<kTileTokens>::kRowBytes;
    return (first + (step_in_stage * F::kTokenParts + part) * per_part) * kRowBytes;
  }

  int first;
  int per_part;
};

// A position in the ring of stages. Each role keeps its own, and they all take the same steps.
class Cursor {
 public:
  MOEFUSE_INLINE int stage() const { return step_ % kStages; }
  MOEFUSE_INLINE uint32_t lap() const { return step_ / kStages; }

  // A vector of four token scales arrives with the first of its steps, and has a ring of its own.
  // Each vector lasts at least one step, so `kStages` of them are enough.
  MOEFUSE_INLINE int scale_vector() const { return scale_ / kScalesPerVector % kStages; }
  MOEFUSE_INLINE int scale_in_vector() const { return scale_ % kScalesPerVector; }

  MOEFUSE_INLINE Cursor earlier_by(int stages) const {
    Cursor earlier = *this;
    earlier.step_ -= stages;
    return earlier;
  }

  MOEFUSE_INLINE void advance() {
    ++step_;
    ++scale_;
  }
  MOEFUSE_INLINE void end_tile() { scale_ += -scale_ % kScalesPerVector; }

 private:
  uint32_t step_ = 0;
  uint32_t scale_ = 0;
};

struct BlockState {
  // The router GEMM borrows them before the first tile.
  Stage stages[kStages];
  alignas(16) float token_scales[kStages][kTileTokens][kScalesPerVector];
  alignas(8) float weight_scales[kStages][kHalves];
  // The padding spreads a fragment's tokens over the banks.
  alignas(16) float exchange[kRelayTokens][kHalfRows + 4];
  Tile tiles[kTilesInFlight];

  int expert_counts[kExperts.num_experts];
  // Token tiles in this expert and all before it.
  uint16_t tiles_through[kExperts.num_experts];
  int claimed_item;
  int first_position;
  int peer_tokens;
  bool has_lost_peer;
  // Used when the block routes the tokens itself.
  int32_t ids[kMaxSelfRoutedTokens * kTopK];
  float routing_weights[kMaxSelfRoutedTokens * kTopK];

  Barrier logits_full[kMaxLogitsStages];
  Barrier logits_empty[kMaxLogitsStages];
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
  Barrier tile_posted[kTilesInFlight];
  Barrier tile_stored[kTilesInFlight];
  Barrier tile_wanted;
  Barrier outputs_ready;
  // The gather warps take no steps in a fetch tile, so nothing else shows that they have read it.
  Barrier fetch_seen;
  Mailbox claimed_position;

  MOEFUSE_INLINE void init_barriers(const LayerParams& params) {
    if (is_on_wgmma(params.logits_method)) {
      const int warps = tile_of(params.logits_method).tokens / kWarpRows;
      for (Barrier& barrier : logits_full) barrier.init(1);
      for (Barrier& barrier : logits_empty) barrier.init(warps);
    }
    for (Barrier& barrier : stage_full) barrier.init(1 + kHalves + kGatherThreads);
    for (Barrier& barrier : stage_empty) barrier.init(kMathWarps * cluster_blocks(params));
    for (Barrier& barrier : tile_posted) barrier.init(1);
    for (Barrier& barrier : tile_stored) barrier.init(kMathWarps);
    tile_wanted.init(cluster_blocks(params));
    outputs_ready.init(1);
    if constexpr (kHasPeers) fetch_seen.init(kGatherThreads / kWarpSize);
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

  MOEFUSE_INLINE void wait_until_full(Cursor cursor) {
    stage_full[cursor.stage()].wait(cursor.lap());
  }

  MOEFUSE_INLINE int id_of(const LayerParams& params, int slot) const {
    return is_self_routed(params) ? ids[slot] : params.workspace.ids[slot];
  }

  MOEFUSE_INLINE float weight_of(const LayerParams& params, int bank, int slot) const {
    if (bank == kSharedBank) {
      return kExperts.has_shared_gate ? params.workspace.shared_weights[slot] : 1.0F;
    }
    return is_self_routed(params) ? routing_weights[slot] : params.workspace.weights[slot];
  }

  // A tile's rows are in memory when `counter` has reached `count`.
  struct Progress {
    const uint32_t* counter;
    uint32_t count;
  };

  // For a tile that has to wait: a down tile, or with peers any routed one.
  MOEFUSE_INLINE Progress input_progress(const LayerParams& params, const Tile& tile) const {
    if (kHasPeers && !tile.is_down()) {
      return {fetched_rows(params.workspace, tile.expert),
              static_cast<uint32_t>(expert_counts[tile.expert])};
    }
    return {tile.finished_gate_up(params), static_cast<uint32_t>(tile.gate_up_panels())
                                               << splits_tiles(params)};
  }
};
static_assert(sizeof(BlockState) <= kLayerSharedBytes);

}  // namespace moefuse::cuda
