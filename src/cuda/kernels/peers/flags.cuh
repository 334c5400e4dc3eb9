// Other ranks' buffers, and the flags by which ranks wait for each other.
//
// Every rank's buffer has one layout, so a peer's copy of a thing lies at a fixed distance. A slot
// of rank r is numbered `r * kRankSlots + slot` where it meets its expert.
#pragma once

#include "cuda/kernels/queue/board.cuh"

namespace moefuse::cuda {

constexpr int kRankSlots = larger(kExperts.peers.max_tokens, 1) * kTopK;
static_assert(kRanks <= kWarpSize, "lane r deals with rank r");

template <typename T>
MOEFUSE_INLINE T* at_peer(const LayerParams& params, int rank, T* own) {
  if constexpr (!kHasPeers) return own;
  return reinterpret_cast<T*>(reinterpret_cast<int64_t>(own) + params.peers.offsets[rank]);
}

struct SlotHome {
  int rank;
  int slot;
};

MOEFUSE_INLINE SlotHome home_of(uint32_t slot) {
  if constexpr (!kHasPeers) return {0, static_cast<int>(slot)};
  return {static_cast<int>(slot / kRankSlots), static_cast<int>(slot % kRankSlots)};
}

// It is counted on the device, so that a graph's replays differ. Flags hold the latest call's.
MOEFUSE_INLINE uint32_t call_number(const LayerParams& params) {
  return params.workspace.flags->finished_calls + 1;
}

// Sets this rank's entry in `flags` of rank `rank`, and releases all that this thread has seen.
MOEFUSE_INLINE void tell_peer(const LayerParams& params, int rank, uint32_t* flags) {
  store_release_to_peers(at_peer(params, rank, flags + params.peers.rank), call_number(params));
}

// One more than the rank that some rank gave up on, or 0. It never goes back to 0.
MOEFUSE_INLINE uint32_t missing_rank(const LayerParams& params) {
  return load_acquire_from_peers(&params.workspace.flags->missing_rank);
}

// Acquires what the rank released. False if any rank has given up, as this one does in time.
MOEFUSE_INLINE bool wait_for_peer(const LayerParams& params, int rank, const uint32_t* flags) {
  const uint32_t call = call_number(params);
  const uint64_t start = nanoseconds();
  while (static_cast<int>(load_acquire_from_peers(flags + rank) - call) < 0) {
    if (missing_rank(params) != 0) return false;
    if (nanoseconds() - start < params.peers.timeout_ns) continue;
    // A rank that was only late must not take our silence about its slots for results.
    for (int peer = 0; peer < kRanks; ++peer) {
      store_release_to_peers(at_peer(params, peer, &params.workspace.flags->missing_rank),
                             rank + 1);
    }
    return false;
  }
  return true;
}

}  // namespace moefuse::cuda
