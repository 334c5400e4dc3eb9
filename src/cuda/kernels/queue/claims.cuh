// Work that whole blocks share out. Items are claimed, never derived from a block's number, so the
// blocks that are resident can finish without those that another stream keeps off the card.
#pragma once

#include "cuda/kernels/queue/board.cuh"

namespace moefuse::cuda {

// For thread 0, whose first claim may come long before the work.
MOEFUSE_INLINE int claim(const WorkCounters& counters) { return atomicAdd(counters.claimed, 1U); }

// For all the block's threads. Returns when every item has been claimed.
template <typename Work>
MOEFUSE_INLINE void take_items(const WorkCounters& counters, int items, int claimed, Board& board,
                               Work work) {
  while (true) {
    if (threadIdx.x == 0) board.claimed_item = claimed;
    __syncthreads();
    const int item = uniform(board.claimed_item);
    if (item >= items) return;
    work(item);
    __syncthreads();
    // Each is a trip to L2, so they are made side by side. The release covers the item's results.
    if (threadIdx.x == 0) claimed = claim(counters);
    if (threadIdx.x == kWarpSize) add_release(counters.finished, 1);
    __syncwarp();  // Or ptxas may take the warp for divided, and use no uniform register again.
  }
}

// Acquires every item's results, and the barrier passes that on to the other threads.
MOEFUSE_INLINE void wait_for_items(const WorkCounters& counters, int items) {
  if (threadIdx.x == 0) wait_for_count(counters.finished, items);
  __syncthreads();
}

}  // namespace moefuse::cuda
