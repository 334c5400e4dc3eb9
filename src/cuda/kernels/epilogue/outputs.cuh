// What follows a down tile: each slot's 256 outputs, rounded to BF16 and left for the combine.
//
// They are stored in the order that the tensor cores leave them in, so that a thread writes 16
// bytes straight from its registers. A strip is 16 columns of each half, and vector
// `4 * strip + j` of a panel holds these four pairs, counted from column `16 * strip`:
//
//   2j, 2j+1  |  8+2j, 9+2j  |  128+2j, 129+2j  |  136+2j, 137+2j
#pragma once

#include "cuda/kernels/epilogue/sums.cuh"

namespace moefuse::cuda {

constexpr int kStrips = kHalfRows / 16;

// The 32 vectors of one slot and one down panel.
MOEFUSE_INLINE uint4* output_vectors(const LayerParams& params, int bank, int slot, int panel) {
  return reinterpret_cast<uint4*>(params.workspace.banks[bank].outputs) +
         (static_cast<int64_t>(slot) * kDownPanels + panel) * kWarpSize;
}

// Those of a tile's token, on the rank that brought it.
MOEFUSE_INLINE uint4* output_vectors(const LayerParams& params, const Tile& tile, int token) {
  const SlotHome home = home_of(tile.slots[token]);
  uint4* const own = output_vectors(params, tile.bank(), home.slot, tile.panel);
  return tile.is_shared() ? own : at_peer(params, home.rank, own);
}

template <int kColumns>
MOEFUSE_INLINE uint32_t bf16_pair(Fragment<kColumns>& sums, int lower, int octet) {
  return narrow_pair(sums.at(lower, octet, 0), sums.at(lower, octet, 1), DType::kBF16);
}

MOEFUSE_INLINE void store_outputs(TokenRowSums& sums, const LayerParams& params, const Tile& tile) {
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (sums.token(lower) >= tile.tokens) continue;
    uint4* vectors = output_vectors(params, tile, sums.token(lower));
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto pair = [&](int half, int second) {
        return bf16_pair(sums.halves[half], lower, 2 * strip + second);
      };
      vectors[4 * strip + lane_in_quad()] = {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
    }
  }
}

// A warp's weight rows are one strip. Transposing gives each quad a token, as above.
template <int kTokens, bool kSplit>
MOEFUSE_INLINE void store_outputs(WeightRowSums<kTokens, kSplit>& sums, const LayerParams& params,
                                  const Tile& tile) {
  const int strip = thread_index() / kWarpSize;
#pragma unroll
  for (int octet = 0; octet < kTokens / 8; ++octet) {
    const auto pair = [&](int half, int second) {
      return transpose_fragment(bf16_pair(sums.halves[half], second, octet));
    };
    const uint4 vector = {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
    const int token = 8 * octet + quad_index();
    if (token >= tile.tokens) continue;
    uint4& place = output_vectors(params, tile, token)[4 * strip + lane_in_quad()];
    if constexpr (!kSplit) {
      place = vector;
    } else if (sums.has_rows(tile, 0)) {
      place.x = vector.x;
      place.z = vector.z;
    } else {
      place.y = vector.y;
      place.w = vector.w;
    }
  }
}

}  // namespace moefuse::cuda
