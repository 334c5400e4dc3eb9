// The scheduler warp: claims tiles from the queue, and tells the other blocks what has finished.
#pragma once

#include "cuda/kernels/queue/board.cuh"

namespace moefuse::cuda {

// For one thread of the cluster's first block. Even the first tile is claimed, never derived from
// the block's number, because a block that is not resident must not own anything.
MOEFUSE_INLINE int claim_position(const LayerParams& params) {
  return atomicAdd(params.workspace.queue_head, 1U);
}

constexpr int kUnclaimed = -1;

// Blocks that claim at once seem to be served GPC by GPC, so a few gate/up tiles would crowd a few
// GPCs' paths to L2. Hopper's lowest multiprocessors seem to lie in every GPC, so they claim first.
MOEFUSE_INLINE void make_early_claim(const LayerParams& params, Board& board) {
  if (threadIdx.x != kSchedulerWarp * kWarpSize || rank_in_cluster() != 0) return;
  const bool is_early = !kIsHopper || multiprocessor_index() < params.early_multiprocessors;
  board.first_position = is_early ? claim_position(params) : kUnclaimed;
}

// The choice of experts hides this trip to L2. Picking the same thread as above would keep a
// register through the router GEMM, and spill.
MOEFUSE_INLINE void make_late_claim(const LayerParams& params, Board& board) {
  if (warp_index() == kSchedulerWarp && rank_in_cluster() == 0 && is_elected_lane() &&
      board.first_position == kUnclaimed) {
    board.first_position = claim_position(params);
  }
  __syncwarp();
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
              .routed_gate_up_panels = share_of(kRoutedGateUpPanels, Phase::kGateUp),
              .shared_gate_up_panels = share_of(kSharedGateUpPanels, Phase::kGateUp),
              .down_panels = ceil_div(share_of(kDownPanels, Phase::kDown), down_run()),
              .workers = static_cast<int>(gridDim.x) >> is_paired(params)};
    if constexpr (kHasPeers) fetch_items_ = count_fetch_items();
    __syncwarp();
  }

  MOEFUSE_INLINE DownTiles run() {
    for (uint32_t turn = 0;; ++turn) {
      const int position = lane_index() == 0 ? next_position(turn) : 0;
      int tiles = post_item(__shfl_sync(kAllLanes, position, 0));
      if (tiles == 0) break;
      while (true) {
        // The next tile needs a place, and other blocks wait for an earlier gate/up tile.
        retire_until(max(posted_ + 1 - kTilesInFlight, min(awaited_, posted_ - 1)));
        if (!kHasRuns || --tiles == 0) break;
        post_next_panel(tiles == 1);
      }
    }
    retire_until(posted_ - 1);
    const int all = (queue_.routed_tiles + queue_.shared_tiles) * kDownPanels;
    return {down_tiles_, all << splits_of(params_, Phase::kDown)};
  }

 private:
  static constexpr int kListsPerLane = ceil_div(kExperts.num_experts, kWarpSize);
  static constexpr bool kHasRuns = longest_run(kExperts) > 1;

  MOEFUSE_INLINE int down_run() const { return kHasRuns ? params_.down_run : 1; }

  MOEFUSE_INLINE int next_position(uint32_t turn) const {
    if (rank_in_cluster() != 0) return board_.claimed_position.receive(turn);
    // Claiming late keeps the load even, and starts tiles that share weights at the same time.
    // The partner has read its mail by then, since it too has asked for the next item.
    if (turn > 0) board_.tile_wanted.wait(turn - 1);
    const int position = turn == 0 ? board_.first_position : claim_position(params_);
    if (is_paired(params_)) board_.claimed_position.send(position);
    return position;
  }

  // Both divisors are constants.
  MOEFUSE_INLINE int tiles_for(uint32_t slots) const {
    return params_.tile_tokens == kTileTokens ? ceil_div(slots, kTileTokens)
                                              : ceil_div(slots, kMaxSwappedTokens);
  }

  // A pair takes the panels of a matrix two at a time, unless it splits each. Each pair or lone
  // block that has a part of a split panel has an item.
  MOEFUSE_INLINE int share_of(int panels, Phase phase) const {
    if (const int splits = splits_of(params_, phase)) return panels << (splits - kIsHopper);
    return is_paired(params_) ? ceil_div(panels, 2) : panels;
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
    const int items =
        share_of(ceil_div(__reduce_add_sync(kAllLanes, rows), kMathWarps), Phase::kFetch);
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

  MOEFUSE_INLINE Tile& tile_number(uint32_t number) const {
    return board_.tiles[number % kTilesInFlight];
  }

  MOEFUSE_INLINE void post() {
    if (!kIsHopper && lane_index() == 0) tile_number(posted_).number = posted_;
    board_.tile_posted[static_cast<uint32_t>(posted_++) % kTilesInFlight].arrive_as_warp();
  }

  // Posts the item's first tile, or the end of the queue. Returns how many tiles the item has.
  MOEFUSE_INLINE int post_item(int position) {
    const bool fetches = kHasPeers && position < fetch_items_;
    const QueueItem item =
        fetches ? QueueItem{Phase::kFetch} : item_at(queue_, position - fetch_items_);
    Tile& tile = tile_number(posted_);
    if (lane_index() == 0) tile.phase = item.phase;
    int tiles = fetches;
    if (fetches) {
      tile.panel = position * cluster_blocks(params_) + rank_in_cluster();
      tile.tokens = fetch_items_ * cluster_blocks(params_);
    } else if (item.phase != Phase::kEnd) {
      tiles = describe(item, tile);
      if (posted_ == 0 && item.phase == Phase::kDown && lane_index() == 0) give_way(tile);
    }
    if (item.phase == Phase::kGateUp && lane_index() == 0) tile.gate_up_number = gate_up_tiles_++;
    post();
    if (item.phase != Phase::kDown) awaited_ = posted_;
    return tiles;
  }

  // A run's later tiles have the same slots, and so cost no trip to L2. No run is split.
  MOEFUSE_INLINE void post_next_panel(bool is_last) {
    const Tile& last = tile_number(posted_ - 1);
    Tile& tile = tile_number(posted_);
    for (int word = lane_index(); word < sizeof(Tile) / sizeof(uint32_t); word += kWarpSize)
      reinterpret_cast<uint32_t*>(&tile)[word] = reinterpret_cast<const uint32_t*>(&last)[word];
    __syncwarp();
    if (lane_index() == 0) {
      tile.panel += cluster_blocks(params_);
      if (tile.panel >= kDownPanels) tile.tokens = 0;
      tile.input_is_ready = true;
      tile.ends_item = is_last;
    }
    post();
  }

  // This block's part of an item, and the length of its run.
  struct Share : PairShare {
    int split_side;
    int warps;
    int run;
  };

  // The item's `panel` counts runs, pairs of panels, or the parts of split ones.
  MOEFUSE_INLINE Share own_share(TilePlace item, Phase phase, int tiles, int panels) const {
    const int splits = splits_of(params_, phase);
    const int most = phase == Phase::kDown ? down_run() : 1;
    item.panel *= most;
    const int run = min(most, share_of(panels, phase) - item.panel);
    PairShare share = {item, splits > 0 && kIsHopper && kExperts.may_split_rows()};
    if (is_paired(params_) && splits == 0) share = share_of_pair(item, tiles, rank_in_cluster());
    const int split_side = share.place.panel % 2;
    if (!kIsHopper && splits > 0) share.place.panel /= 2;
    const int warps = splits < 2 ? 0xFF : 0xF << share.place.panel % 2 * 4;
    if (splits == 2) share.place.panel /= 2;
    return {share, split_side, warps, run};
  }

  // Returns how many tiles the item has.
  MOEFUSE_INLINE int describe(QueueItem item, Tile& tile) const {
    const bool is_shared = kHasShared && item.bank == kSharedBank;
    const bool is_down = item.phase == Phase::kDown;
    const int gate_up_panels = is_shared ? kSharedGateUpPanels : kRoutedGateUpPanels;
    const int panels = is_down ? kDownPanels : gate_up_panels;
    const uint32_t items_per_tile = is_down ? queue_.down_panels : share_of(panels, item.phase);
    const int expert = is_shared ? 0 : expert_of(item.index / items_per_tile);
    const int count = is_shared ? params_.tokens : board_.expert_counts[expert];
    const int tiles = tiles_for(count);
    const int first_tile = is_shared ? 0 : board_.tiles_through[expert] - tiles;
    const TilePlace place =
        place_in_expert(item.index - first_tile * items_per_tile, tiles, items_per_tile);
    const Share share = own_share(place, item.phase, tiles, panels);
    const int first = share.place.token_tile * params_.tile_tokens;
    const int tokens = share.place.panel < panels ? min(count - first, params_.tile_tokens) : 0;

    list_slots(is_shared, expert, first, tokens, tile);
    name_input_rows(is_down || is_shared, tokens, tile);
    if (lane_index() != 0) return share.run;
    tile.is_split = splits_of(params_, item.phase) > 0;
    tile.warps = share.warps;
    tile.ends_item = share.run == 1;
    tile.in_shared_bank = is_shared;
    tile.shares_weights = share.shares_weights;
    tile.streams_weights = params_.streams_weights[is_shared ? kSharedBank : kRoutedBank] &&
                           tiles <= cluster_blocks(params_);
    // Both blocks of a pair have the same expert, and so keep step.
    tile.may_double_stages = count <= kMaxNarrowTokens;
    if constexpr (!kIsHopper) tile.own_split_side = share.split_side;
    tile.expert = expert;
    tile.token_tile = first_tile + share.place.token_tile;
    tile.panel = share.place.panel;
    tile.tokens = tokens;
    // Looking now saves the gather warps a trip to L2. Waiting here would hold up the weights, and
    // so would looking for a block's first tile, whose input is seldom ready.
    const auto [counter, needed] = board_.input_progress(params_, tile);
    tile.input_is_ready = (item.phase == Phase::kGateUp && (!kHasPeers || is_shared)) ||
                          (posted_ > 0 && load_acquire(counter) >= needed);
    return share.run;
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

  MOEFUSE_INLINE void list_slots(bool is_shared, int expert, int first, int tokens,
                                 Tile& tile) const {
    if (is_shared) {
      for (int i = lane_index(); i < tokens; i += kWarpSize) tile.slots[i] = first + i;
    } else if (is_self_routed(params_)) {
      find_slots(expert, first, tokens, tile);
    } else {
      copy_slots(expert, first, tokens, tile);
    }
    __syncwarp();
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

  // Waits for the tiles before `end`, whose places are then free. The release takes a trip to L2,
  // which this warp makes so that the math warps need not.
  MOEFUSE_INLINE void retire_until(int end) {
    for (; retired_ < end; ++retired_) {
      const uint32_t number = retired_;
      board_.tile_stored[number % kTilesInFlight].wait(number / kTilesInFlight);
      const Tile& tile = tile_number(number);
      if (tile.is_down()) {
        down_tiles_ += tile.tokens > 0;
      } else if (tile.phase == Phase::kGateUp && tile.tokens > 0 && lane_index() == 0) {
        // Releases the tile's intermediate to the down tiles of its tokens.
        add_release(tile.finished_gate_up(params_), 1);
      }
      __syncwarp();
    }
  }

  const LayerParams& params_;
  Board& board_;
  QueueShape queue_;
  int fetch_items_ = 0;
  int gate_up_tiles_ = 0;
  int down_tiles_ = 0;
  // Counts of the block's tiles. Other blocks may be waiting for the last of the awaited ones.
  int posted_ = 0;
  int awaited_ = 0;
  int retired_ = 0;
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
