// What the warps of a block tell each other about the routing and the tiles.
#pragma once

#include "cuda/kernels/ptx/sync.cuh"
#include "cuda/kernels/queue/tile.cuh"

namespace moefuse::cuda {

// The tile being multiplied, and those whose loads have begun. The shortest take a stage each,
// and 99 KB hold only two stages.
constexpr int kTilesInFlight = kSharedBytes > 99 << 10 ? 4 : 2;

// The warps that tell the scheduler when they are done with a tile.
constexpr int kTileReaders = kIsHopper ? kMathWarps : kLayerWarps - 1;

constexpr int kSelfRoutedTokens = self_routed_tokens(kTopK);

MOEFUSE_INLINE bool is_paired(const LayerParams& params) { return kIsHopper && params.paired; }
MOEFUSE_INLINE int cluster_blocks(const LayerParams& params) { return is_paired(params) ? 2 : 1; }

MOEFUSE_INLINE int splits_of(const LayerParams& params, Phase phase) {
  constexpr bool kMaySplitRows = kExperts.may_split_rows();
  if (phase == Phase::kDown) return kMaySplitRows ? params.down_splits : 0;
  return kMaySplitRows || kMaySplitHalves ? params.gate_up_splits : 0;
}

MOEFUSE_INLINE bool is_self_routed(const LayerParams& params) {
  return !kHasPeers && params.tokens <= kSelfRoutedTokens;
}

MOEFUSE_INLINE bool has_weights(int id) { return id != kSkipped && id < kExperts.num_experts; }

MOEFUSE_INLINE uint32_t* fetched_rows(const Workspace& workspace, int expert) {
  return workspace.expert_counts + expert * kCounterStride + 1;
}

struct Board {
  Tile tiles[kTilesInFlight];
  int expert_counts[kExperts.num_experts];
  // Token tiles in this expert and all before it.
  uint16_t tiles_through[kExperts.num_experts];
  int claimed_item;
  int first_position;
  int peer_tokens;
  bool has_lost_peer;
  // Used when the block routes the tokens itself.
  int32_t ids[kSelfRoutedTokens * kTopK];
  float routing_weights[kSelfRoutedTokens * kTopK];

  Barrier tile_posted[kTilesInFlight];
  Barrier tile_stored[kTilesInFlight];
  Barrier tile_wanted;
  Barrier outputs_ready;
  // The gather warps take no steps in a fetch tile, so nothing else shows that they have read it.
  Barrier fetch_seen;
  Mailbox claimed_position;

  MOEFUSE_INLINE void init_barriers(const LayerParams& params) {
    for (Barrier& barrier : tile_posted) barrier.init(kWarpArrivals);
    for (Barrier& barrier : tile_stored) barrier.init(kTileReaders * kWarpArrivals);
    tile_wanted.init(cluster_blocks(params));
    outputs_ready.init(1);
    if constexpr (kHasPeers) fetch_seen.init(kGatherThreads / kWarpSize);
    claimed_position.init();
  }

  // The block's tile number `number`, once the scheduler has posted it.
  MOEFUSE_INLINE const Tile& wait_for_tile(uint32_t number) {
    tile_posted[number % kTilesInFlight].wait(number / kTilesInFlight);
    return tiles[number % kTilesInFlight];
  }

  // For a warp that fills the stages, once it has read all that it needs of the tile. Hopper's have
  // used those values by their last arrival on the ring, and save themselves this one.
  MOEFUSE_INLINE void finish_feeding(uint32_t number) {
    if constexpr (!kIsHopper) tile_stored[number % kTilesInFlight].arrive_as_warp();
  }

  MOEFUSE_INLINE int id_of(const LayerParams& params, int slot) const {
    return is_self_routed(params) ? ids[slot] : params.workspace.ids[slot];
  }

  MOEFUSE_INLINE float weight_of(const LayerParams& params, int bank, int slot) const {
    if (bank == kSharedBank) {
      return kInput.has_shared_gate() ? params.workspace.shared_weights[slot] : 1.0F;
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
                                               << splits_of(params, Phase::kGateUp)};
  }
};

}  // namespace moefuse::cuda
