// The scheduler warp: claims tiles from the queue, and tells the other blocks what has finished.
#pragma once

#include "cuda/kernels/block_state.cuh"

namespace moefuse::cuda {

// For one thread of the cluster's first block. Even the first tile is claimed, never derived from
// the block's number, because a block that is not resident must not own anything.
MOEFUSE_INLINE int claim_position(const ExpertsParams& params) {
  return atomicAdd(params.workspace.queue_head, 1U);
}

class Scheduler {
 public:
  MOEFUSE_INLINE Scheduler(const ExpertsParams& params, BlockState& state)
      : params_(params), state_(state) {
    queue_ = {.routed_tiles = number_token_tiles(),
              .shared_tiles = kHasShared ? tiles_for(params.tokens) : 0,
              .routed_gate_up_blocks = ceil_div(kExperts.routed.width, kBlock),
              .shared_gate_up_blocks = ceil_div(kExperts.shared.width, kBlock),
              .down_blocks = kDownBlocks,
              .workers = static_cast<int>(gridDim.x) >> params.paired};
    if (lane_index() == 0) state.down_items = queue_.down_items() * cluster_blocks(params);
    __syncwarp();
  }

  MOEFUSE_INLINE void run() {
    for (uint32_t number = 0;; ++number) {
      const int position = lane_index() == 0 ? next_position(number) : 0;
      const bool has_tile = post(number, __shfl_sync(kAllLanes, position, 0));
      if (number > 0) retire(number - 1);
      if (!has_tile) break;
    }
    // Releases the outputs of all this block's down tiles to the combine.
    if (lane_index() == 0 && down_tiles_ > 0) {
      add_release(params_.workspace.finished_down, down_tiles_);
    }
  }

 private:
  MOEFUSE_INLINE int next_position(uint32_t number) const {
    if (rank_in_cluster() != 0) return state_.claimed_position.receive(number);
    // Claiming late keeps the load even, and starts tiles that share weights at the same time.
    // The partner has read its mail by then, since it too has asked for the next tile.
    if (number > 0) state_.tile_wanted.wait(number - 1);
    const int position = number == 0 ? state_.first_position : claim_position(params_);
    if (params_.paired) state_.claimed_position.send(position);
    return position;
  }

  // For a pair, the queue's token tiles are twice as tall. Both divisors are constants.
  MOEFUSE_INLINE int tiles_for(uint32_t slots) const {
    return share_of(params_.tile_tokens == kTileTokens ? ceil_div(slots, kTileTokens)
                                                       : ceil_div(slots, kMaxSwappedTokens));
  }

  // What one block of the cluster takes, rounded up.
  MOEFUSE_INLINE int share_of(int count) const {
    return (count + params_.paired) >> params_.paired;
  }

  MOEFUSE_INLINE int number_token_tiles() const {
    const int first = lane_index() * kExpertsPerLane;
    const auto tiles_of = [&](int i) {
      return first + i < kNumExperts ? tiles_for(state_.expert_counts[first + i]) : 0;
    };
    int tiles = 0;
#pragma unroll 8
    for (int i = 0; i < kExpertsPerLane; ++i) tiles += tiles_of(i);
    tiles = sum_of_lower_lanes(tiles);
#pragma unroll 8
    for (int i = 0; i < kExpertsPerLane; ++i) {
      tiles += tiles_of(i);
      if (first + i < kNumExperts) state_.tiles_through[first + i] = tiles;
    }
    return __shfl_sync(kAllLanes, tiles, kWarpSize - 1);
  }

  MOEFUSE_INLINE int expert_of(int token_tile) const {
    int experts_before = 0;
#pragma unroll 8
    for (int i = 0; i < kExpertsPerLane; ++i) {
      const int expert = i * kWarpSize + lane_index();
      experts_before += expert < kNumExperts && state_.tiles_through[expert] <= token_tile;
    }
    return __reduce_add_sync(kAllLanes, experts_before);
  }

  // Returns false at the end of the queue, which is posted too.
  MOEFUSE_INLINE bool post(uint32_t number, int position) const {
    const QueueItem item = item_at(queue_, position);
    Tile& tile = state_.tiles[number % kTilesInFlight];
    if (lane_index() == 0) tile.phase = item.phase;
    if (item.phase != Phase::kEnd) describe(item, tile);
    state_.tile_posted[number % kTilesInFlight].arrive_as_warp();
    return item.phase != Phase::kEnd;
  }

  MOEFUSE_INLINE void describe(QueueItem item, Tile& tile) const {
    const bool is_shared = kHasShared && item.bank == kSharedBank;
    const int gate_up_blocks =
        is_shared ? queue_.shared_gate_up_blocks : queue_.routed_gate_up_blocks;
    const int blocks = item.phase == Phase::kDown ? kDownBlocks : gate_up_blocks;
    const int expert = is_shared ? 0 : expert_of(item.index / blocks);
    const int count = is_shared ? params_.tokens : state_.expert_counts[expert];
    const int tiles = tiles_for(count);
    const int first_tile = is_shared ? 0 : state_.tiles_through[expert] - tiles;
    const TilePlace place = place_in_expert(item.index - first_tile * blocks, tiles, blocks);
    const int height = params_.tile_tokens * cluster_blocks(params_);
    const int rows = min(count - place.token_tile * height, height);
    const int skipped = rank_in_cluster() * share_of(rows);
    const int first = place.token_tile * height + skipped;
    const int tokens = min(rows - skipped, share_of(rows));

    if (is_shared) {
      for (int i = lane_index(); i < tokens; i += kWarpSize) tile.slots[i] = first + i;
    } else if (is_self_routed(params_)) {
      find_slots(expert, first, tokens, tile);
    } else {
      copy_slots(expert, first, tokens, tile);
    }
    __syncwarp();
    name_input_rows(item.phase == Phase::kDown || is_shared, tokens, tile);
    if (lane_index() != 0) return;
    tile.in_shared_bank = is_shared;
    tile.is_only_reader = tiles == 1;
    tile.expert = expert;
    tile.token_tile = (first_tile + place.token_tile) * cluster_blocks(params_) + rank_in_cluster();
    tile.block = place.block;
    tile.tokens = tokens;
    // Looking now saves the gather warps a trip to L2. Waiting here would hold up the weights.
    tile.input_is_ready = item.phase == Phase::kGateUp ||
                          load_acquire(tile.finished_gate_up(params_)) >= gate_up_blocks;
  }

  static MOEFUSE_INLINE void name_input_rows(bool rows_are_slots, int tokens, Tile& tile) {
#pragma unroll
    for (int first = 0; first < kTileTokens; first += kWarpSize) {
      const int row = first + lane_index();
      const uint32_t slot = tokens == 0 ? 0 : tile.slots[min(row, tokens - 1)];
      tile.input_rows[row] = rows_are_slots ? slot : slot / kTopK;
    }
  }

  MOEFUSE_INLINE void copy_slots(int expert, int first, int tokens, Tile& tile) const {
    const Workspace& workspace = params_.workspace;
    const int32_t* list = workspace.expert_slots + expert * workspace.slot_capacity + first;
    int slots[kTileTokens / kWarpSize];
#pragma unroll
    for (int i = 0; i < kTileTokens; i += kWarpSize) {
      slots[i / kWarpSize] = i + lane_index() < tokens ? list[i + lane_index()] : 0;
    }
#pragma unroll
    for (int i = 0; i < kTileTokens; i += kWarpSize) {
      tile.slots[i + lane_index()] = slots[i / kWarpSize];
    }
  }

  // Lists the expert's slots in rising order, so that every block cuts them into the same tiles.
  MOEFUSE_INLINE void find_slots(int expert, int first, int tokens, Tile& tile) const {
    const int num_slots = params_.tokens * kTopK;
    int row = -first;
#pragma unroll 1
    for (int base = 0; base < num_slots; base += kWarpSize) {
      const int slot = base + lane_index();
      const bool matches = slot < num_slots && state_.ids[slot] == expert;
      const uint32_t matching = __ballot_sync(kAllLanes, matches);
      const int my_row = row + __popc(matching & ((1U << lane_index()) - 1));
      if (matches && my_row >= 0 && my_row < tokens) tile.slots[my_row] = slot;
      row += __popc(matching);
    }
  }

  // The release takes a trip to L2, which this warp makes so that the math warps need not.
  MOEFUSE_INLINE void retire(uint32_t number) {
    state_.tile_stored[number % kTilesInFlight].wait(number / kTilesInFlight);
    const Tile& tile = state_.tiles[number % kTilesInFlight];
    if (tile.is_down()) {
      ++down_tiles_;
    } else if (lane_index() == 0) {
      // Releases the tile's intermediate to the down tiles of its tokens.
      add_release(tile.finished_gate_up(params_), 1);
    }
    __syncwarp();
  }

  const ExpertsParams& params_;
  BlockState& state_;
  QueueShape queue_;
  int down_tiles_ = 0;
};

}  // namespace moefuse::cuda
