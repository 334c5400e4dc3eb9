// With peers: finds the slots that every rank sends to our experts, and fetches their rows.
#pragma once

#include "cuda/kernels/peers/flags.cuh"
#include "cuda/kernels/queue/dispatch.cuh"

namespace moefuse::cuda {

// The parts into which one rank's slots are cut to be searched.
constexpr int kCollectParts = smaller(ceil_div(kRankSlots, 4 * kLayerThreads), 16);

// One block speaks for the rank. It is the first to have claimed a tile, so it is resident.
MOEFUSE_INLINE bool is_herald(const Board& board) {
  return rank_in_cluster() == 0 && board.first_position == 0;
}

MOEFUSE_INLINE void collect_part(const LayerParams& params, Board& board, int rank, int part) {
  const Workspace& workspace = params.workspace;
  if (threadIdx.x == 0) {
    const bool has_arrived = wait_for_peer(params, rank, workspace.flags->arrived);
    board.peer_tokens = has_arrived ? workspace.flags->tokens[rank] : 0;
  }
  __syncthreads();
  const int32_t* const ids = at_peer(params, rank, workspace.ids);
  const int slots = board.peer_tokens * kTopK;
  for (int slot = part * kLayerThreads + threadIdx.x; slot < slots;
       slot += kCollectParts * kLayerThreads) {
    const int expert = ids[slot] - params.peers.first_expert;
    if (expert >= 0 && expert < kExperts.num_experts) {
      add_to_list(workspace, expert, rank * kRankSlots + slot);
    }
  }
}

// For all the block's threads, once this rank's ids, weights and rows are complete.
MOEFUSE_INLINE void collect_slots(const LayerParams& params, Board& board) {
  const Workspace& workspace = params.workspace;
  const int peer = threadIdx.x;
  if (is_herald(board) && peer < kRanks) {
    *at_peer(params, peer, &workspace.flags->tokens[params.peers.rank]) = params.tokens;
    tell_peer(params, peer, workspace.flags->arrived);
  }
  constexpr int kItems = kRanks * kCollectParts;
  take_items(
      workspace.collect, kItems, threadIdx.x == 0 ? claim(workspace.collect) : 0, board,
      [&](int item) { collect_part(params, board, item / kCollectParts, item % kCollectParts); });
  wait_for_items(workspace.collect, kItems);
  read_counts(params, board);
  if (!is_herald(board) || params.peers.received == nullptr) return;
  for (int expert = threadIdx.x; expert < kExperts.num_experts; expert += kLayerThreads) {
    params.peers.received[expert] += board.expert_counts[expert];
  }
}

template <int kVectors>
MOEFUSE_INLINE void copy_vectors(const void* source, void* destination) {
  // A trip over NVLink takes microseconds, so a long row's loads are all in flight at once.
  constexpr int kAtOnce = smaller(ceil_div(kVectors, kWarpSize), 16);
#pragma unroll 1
  for (int first = lane_index(); first < kVectors; first += kAtOnce * kWarpSize) {
    uint4 vectors[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int vector = first + i * kWarpSize;
      if (vector < kVectors) vectors[i] = static_cast<const uint4*>(source)[vector];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int vector = first + i * kWarpSize;
      if (vector < kVectors) static_cast<uint4*>(destination)[vector] = vectors[i];
    }
  }
}

// A token with two experts here is copied twice, with the same bytes.
MOEFUSE_INLINE void fetch_row(const LayerParams& params, uint32_t slot) {
  constexpr RowForm kForm = BankFormat<kRoutedBank>::kRows;
  constexpr int kBytes = row_bytes(kForm, kHidden);
  const Rows& from = params.workspace.converted;
  const Rows& to = params.workspace.banks[kRoutedBank].input;
  const SlotHome home = home_of(slot);
  const uint64_t token = home.slot / kTopK;
  const uint64_t row = slot / kTopK;
  copy_vectors<kBytes / sizeof(uint4)>(at_peer(params, home.rank, from.values) + token * kBytes,
                                       to.values + row * kBytes);
  if constexpr (is_fp8(kForm)) {
    constexpr int kScales = scale_pitch(kHidden);
    copy_vectors<kScales / kScalesPerVector>(
        at_peer(params, home.rank, from.scales) + token * kScales, to.scales + row * kScales);
  }
}

// The math warps' work in a fetch tile. A peer's memory is not cached here, and every gate/up panel
// reads the row. So a few blocks copy the rows, in the order of the queue, while the others already
// multiply the first experts'.
MOEFUSE_INLINE void fetch_rows(const LayerParams& params, const Board& board, const Tile& tile) {
  const Workspace& workspace = params.workspace;
  // Rows are numbered through all the experts, and the fetching warps take them in turn.
  int row = tile.panel * kMathWarps + warp_index();
  const int stride = tile.tokens * kMathWarps;
#pragma unroll 1
  for (int expert = 0; expert < kExperts.num_experts; ++expert) {
    const int count = board.expert_counts[expert];
    int fetched = 0;
#pragma unroll 1
    for (; row < count; row += stride, ++fetched) {
      fetch_row(params, workspace.expert_slots[expert * workspace.slot_capacity + row]);
    }
    row -= count;
    __syncwarp();
    // Releases the rows to the expert's gate/up tiles.
    if (fetched > 0 && lane_index() == 0) add_release(fetched_rows(workspace, expert), fetched);
  }
}

// For the scheduler warp, once all this rank's outputs are stored. Returns when ours are too.
MOEFUSE_INLINE void finish_with_peers(const LayerParams& params, Board& board) {
  PeerFlags& flags = *params.workspace.flags;
  __syncwarp();
  if (lane_index() < kRanks) {
    if (is_herald(board)) tell_peer(params, lane_index(), flags.finished);
    wait_for_peer(params, lane_index(), flags.finished);
  }
  __syncwarp();
  if (lane_index() != 0) return;
  const uint32_t missing = missing_rank(params);
  board.has_lost_peer = missing != 0;
  if (missing != 0) *params.peers.status = missing;
}

}  // namespace moefuse::cuda
