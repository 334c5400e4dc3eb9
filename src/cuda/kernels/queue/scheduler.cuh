// The scheduler warp: claims tiles from the queue, and tells the other blocks what has finished.
#pragma once

#include "cuda/kernels/queue/board.cuh"

namespace moefuse::cuda {

// For one thread of the cluster's first block. Even the first tile is claimed, never derived from
// the block's number, because a block that is not resident must not own anything.
MOEFUSE_INLINE int claim_position(const LayerParams& params) {
  return atomicAdd(params.workspace.queue_head, 1U);
}

// How many a block has stored, and how many all blocks will.
struct DownTiles {
  int own;
  int all;
};

class Scheduler {
 public:
  MOEFUSE_INLINE Scheduler(const LayerParams& params, Board& board)
      : params_(params), board_(board) {
    queue_ = {.routed_tiles = number_token_tiles(),
              .shared_tiles = kHasShared ? tiles_for(params.tokens) : 0,
              .routed_gate_up_panels = share_of(kRoutedGateUpPanels),
              .shared_gate_up_panels = share_of(kSharedGateUpPanels),
              .down_panels = share_of(kDownPanels),
              .workers = static_cast<int>(gridDim.x) >> is_paired(params)};
    if constexpr (kHasPeers) fetch_items_ = count_fetch_items();
    __syncwarp();
  }

  MOEFUSE_INLINE DownTiles run() {
    for (uint32_t number = 0;; ++number) {
      const int position = lane_index() == 0 ? next_position(number) : 0;
      const bool has_tile = post(number, __shfl_sync(kAllLanes, position, 0));
      if (number > 0) retire(number - 1);
      if (!has_tile) break;
    }
    const int all = (queue_.routed_tiles + queue_.shared_tiles) * kDownPanels;
    return {down_tiles_, all << splits_tiles(params_)};
  }

 private:
  static constexpr int kListsPerLane = ceil_div(kExperts.num_experts, kWarpSize);

  MOEFUSE_INLINE int next_position(uint32_t number) const {
    if (rank_in_cluster() != 0) return board_.claimed_position.receive(number);
    // Claiming late keeps the load even, and starts tiles that share weights at the same time.
    // The partner has read its mail by then, since it too has asked for the next tile.
    if (number > 0) board_.tile_wanted.wait(number - 1);
    const int position = number == 0 ? board_.first_position : claim_position(params_);
    if (is_paired(params_)) board_.claimed_position.send(position);
    return position;
  }

  // Both divisors are constants.
  MOEFUSE_INLINE int tiles_for(uint32_t slots) const {
    return params_.tile_tokens == kTileTokens ? ceil_div(slots, kTileTokens)
                                              : ceil_div(slots, kMaxSwappedTokens);
  }

  // A pair takes the panels of a matrix two at a time, unless it splits each. Lone blocks that
  // split a panel each have an item.
  MOEFUSE_INLINE int share_of(int panels) const {
    if (!kIsHopper && splits_tiles(params_)) return 2 * panels;
    return is_paired(params_) && !splits_tiles(params_) ? ceil_div(panels, 2) : panels;
  }

  MOEFUSE_INLINE int number_token_tiles() const {
    const int first = lane_index() * kListsPerLane;
    const auto tiles_of = [&](int i) {
      return first + i < kExperts.num_experts ? tiles_for(board_.expert_counts[first + i]) : 0;
    };
    int tiles = 0;
#pragma unroll 8
    for (int i = 0; i < kListsPerLane; ++i) tiles += tiles_of(i);
    tiles = sum_of_lower_lanes(tiles);
#pragma unroll 8
    for (int i = 0; i < kListsPerLane; ++i) {
      tiles += tiles_of(i);
      if (first + i < kExperts.num_experts) board_.tiles_through[first + i] = tiles;
    }
    return __shfl_sync(kAllLanes, tiles, kWarpSize - 1);
  }

  // A few rows are fetched by as many blocks as they keep busy. For many, a fifth of the blocks
  // have enough loads in flight to fill NVLink, and the rest start on the tiles.
  MOEFUSE_INLINE int count_fetch_items() const {
    int rows = 0;
    for (int expert = lane_index(); expert < kExperts.num_experts; expert += kWarpSize) {
      rows += board_.expert_counts[expert];
    }
    const int items = share_of(ceil_div(__reduce_add_sync(kAllLanes, rows), kMathWarps));
    return items <= 2 * queue_.workers ? min(items, queue_.workers) : ceil_div(queue_.workers, 5);
  }

  MOEFUSE_INLINE int expert_of(int token_tile) const {
    int experts_before = 0;
#pragma unroll 8
    for (int i = 0; i < kListsPerLane; ++i) {
      const int expert = i * kWarpSize + lane_index();
      experts_before += expert < kExperts.num_experts && board_.tiles_through[expert] <= token_tile;
    }
    return __reduce_add_sync(kAllLanes, experts_before);
  }

  // Returns false at the end of the queue, which is posted too.
  MOEFUSE_INLINE bool post(uint32_t number, int position) const {
    const bool fetches = kHasPeers && position < fetch_items_;
    const QueueItem item =
        fetches ? QueueItem{Phase::kFetch} : item_at(queue_, position - fetch_items_);
    Tile& tile = board_.tiles[number % kTilesInFlight];
    if (lane_index() == 0) tile.phase = item.phase;
    if (fetches) {
      tile.panel = position * cluster_blocks(params_) + rank_in_cluster();
      tile.tokens = fetch_items_ * cluster_blocks(params_);
    } else if (item.phase != Phase::kEnd) {
      describe(item, number == 0, tile);
      if (number == 0 && item.phase == Phase::kDown && lane_index() == 0) give_way(tile);
    }
    board_.tile_posted[number % kTilesInFlight].arrive_as_warp();
    return item.phase != Phase::kEnd;
  }

  MOEFUSE_INLINE void describe(QueueItem item, bool is_first, Tile& tile) const {
    const bool is_shared = kHasShared && item.bank == kSharedBank;
    const int gate_up_panels = is_shared ? kSharedGateUpPanels : kRoutedGateUpPanels;
    const int panels = item.phase == Phase::kDown ? kDownPanels : gate_up_panels;
    const uint32_t items_per_tile = share_of(panels);
    const int expert = is_shared ? 0 : expert_of(item.index / items_per_tile);
    const int count = is_shared ? params_.tokens : board_.expert_counts[expert];
    const int tiles = tiles_for(count);
    const int first_tile = is_shared ? 0 : board_.tiles_through[expert] - tiles;
    PairShare share = {
        place_in_expert(item.index - first_tile * items_per_tile, tiles, items_per_tile),
        splits_tiles(params_)};
    if (is_paired(params_) && !share.shares_weights)
      share = share_of_pair(share.place, tiles, rank_in_cluster());
    const int split_side = share.place.panel % 2;
    if (!kIsHopper && splits_tiles(params_))
      share = {{share.place.token_tile, share.place.panel / 2}, false};
    const int first = share.place.token_tile * params_.tile_tokens;
    const int tokens = share.place.panel < panels ? min(count - first, params_.tile_tokens) : 0;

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
    tile.shares_weights = share.shares_weights;
    tile.streams_weights = params_.streams_weights && tiles <= cluster_blocks(params_);
    // Both blocks of a pair have the same expert, and so keep step.
    tile.may_double_stages = count <= kMaxNarrowTokens;
    const bool is_first_expert = kHasShared ? is_shared : first_tile == 0;
    tile.trails =
        !kHasPeers && item.phase == Phase::kGateUp && !is_first_expert && staggers_experts(queue_);
    if constexpr (!kIsHopper) tile.own_split_side = split_side;
    tile.expert = expert;
    tile.token_tile = first_tile + share.place.token_tile;
    tile.panel = share.place.panel;
    tile.tokens = tokens;
    // Looking now saves the gather warps a trip to L2. Waiting here would hold up the weights, and
    // so would looking for a block's first tile, whose input is seldom ready.
    const auto [counter, needed] = board_.input_progress(params_, tile);
    tile.input_is_ready = (item.phase == Phase::kGateUp && (!kHasPeers || is_shared)) ||
                          (!is_first && load_acquire(counter) >= needed);
  }

  // A block that starts with a down tile cannot use its weights until the gate/up tiles are done,
  // so it leaves the memory to them until their blocks have claimed again. Its loads then fill the
  // gap between the two. The count is never reached if some blocks are kept off the card.
  MOEFUSE_INLINE void give_way(const Tile& tile) const {
    const uint32_t claims = queue_.workers + fetch_items_ + gate_up_items(queue_);
    const Board::Progress input = board_.input_progress(params_, tile);
    spin_until([&] {
      return load_acquire(params_.workspace.queue_head) >= claims ||
             load_acquire(input.counter) >= input.count;
    });
  }

  static MOEFUSE_INLINE void name_input_rows(bool rows_are_slots, int tokens, Tile& tile) {
#pragma unroll
    for (int first = 0; first < kMostTokens; first += kWarpSize) {
      const int row = first + lane_index();
      const uint32_t slot = tokens == 0 ? 0 : tile.slots[min(row, tokens - 1)];
      tile.input_rows[row] = rows_are_slots ? slot : slot / kTopK;
    }
  }

  MOEFUSE_INLINE void copy_slots(int expert, int first, int tokens, Tile& tile) const {
    const Workspace& workspace = params_.workspace;
    const int32_t* list = workspace.expert_slots + expert * workspace.slot_capacity + first;
    int slots[kMostTokens / kWarpSize];
#pragma unroll
    for (int i = 0; i < kMostTokens; i += kWarpSize) {
      slots[i / kWarpSize] = i + lane_index() < tokens ? list[i + lane_index()] : 0;
    }
#pragma unroll
    for (int i = 0; i < kMostTokens; i += kWarpSize) {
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
      const bool matches = slot < num_slots && board_.ids[slot] == expert;
      const uint32_t matching = __ballot_sync(kAllLanes, matches);
      const int my_row = row + __popc(matching & ((1U << lane_index()) - 1));
      if (matches && my_row >= 0 && my_row < tokens) tile.slots[my_row] = slot;
      row += __popc(matching);
    }
  }

  // The release takes a trip to L2, which this warp makes so that the math warps need not.
  MOEFUSE_INLINE void retire(uint32_t number) {
    board_.tile_stored[number % kTilesInFlight].wait(number / kTilesInFlight);
    const Tile& tile = board_.tiles[number % kTilesInFlight];
    if (tile.is_down()) {
      down_tiles_ += tile.tokens > 0;
    } else if (tile.phase == Phase::kGateUp && tile.tokens > 0 && lane_index() == 0) {
      // Releases the tile's intermediate to the down tiles of its tokens.
      add_release(tile.finished_gate_up(params_), 1);
    }
    __syncwarp();
  }

  const LayerParams& params_;
  Board& board_;
  QueueShape queue_;
  int fetch_items_ = 0;
  int down_tiles_ = 0;
};

// The block has no more use for the counters. The last to say so zeroes them for the next call.
MOEFUSE_INLINE void leave(const LayerParams& params) {
  const Workspace& workspace = params.workspace;
  __syncwarp();
  // Orders every block's uses of the counters before the zeroing.
  const uint32_t earlier = lane_index() == 0 ? add_acquire_release(workspace.blocks_left, 1) : 0;
  __syncwarp();
  if (__shfl_sync(kAllLanes, earlier, 0) + 1 != gridDim.x) return;
  if (kHasPeers && lane_index() == 0) ++workspace.flags->finished_calls;
  for (int vector = lane_index(); vector < workspace.counter_vectors; vector += kWarpSize) {
    static_cast<uint4*>(workspace.counters)[vector] = {};
  }
}

}  // namespace moefuse::cuda
