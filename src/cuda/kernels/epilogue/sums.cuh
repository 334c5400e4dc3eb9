// A math warp's share of a tile, in each orientation, and how it passes values to the others.
#pragma once

#include "cuda/kernels/peers/flags.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "cuda/kernels/queue/board.cuh"

namespace moefuse::cuda {

// The usual orientation, for full FP8 tiles. Each warp has 16 tokens, and all 256 weight rows as
// its columns.
struct TokenRowSums {
  static constexpr bool kIsNarrow = false;

  Fragment<kHalfRows> halves[kHalves];

  static MOEFUSE_INLINE int token(int lower, int /*octet*/ = 0, int /*odd*/ = 0) {
    return fragment_row(lower);
  }
  static MOEFUSE_INLINE int weight_row(int /*lower*/, int octet, int odd, uint32_t thread) {
    return fragment_column(octet, odd, thread);
  }
};

// Swapped. Each warp has 16 weight rows of each half, and the tokens as its columns, so the tile
// is padded to `kTokens` and not to 128. In a split tile, one block has the upper rows
// of each warp alone, and another the lower ones.
template <int kTokens, bool kSplit = false>
struct WeightRowSums {
  static constexpr bool kIsNarrow = kTokens <= kMaxNarrowTokens;

  Fragment<kTokens> halves[kHalves];

  static MOEFUSE_INLINE bool has_rows(const Tile& tile, int lower) {
    return !kSplit || lower == tile.split_side();
  }
  static MOEFUSE_INLINE int token(int /*lower*/, int octet, int odd) {
    return fragment_column(octet, odd);
  }
  static MOEFUSE_INLINE int weight_row(int lower, int /*octet*/, int /*odd*/, uint32_t thread) {
    return fragment_row(lower, thread);
  }
};

// Shared memory through which this many tokens' values pass from warp to warp at once. The padding
// spreads a fragment's tokens over the banks.
constexpr int kRelayTokens = 16;
using Relay = float[kRelayTokens][kHalfRows + 4];

MOEFUSE_INLINE void sync_math_warps() { sync_threads<1, kMathThreads>(); }
MOEFUSE_INLINE bool sync_math_warps_and_agree(bool vote) {
  return uniform(sync_threads_and_agree<1, kMathThreads>(vote));
}

}  // namespace moefuse::cuda
