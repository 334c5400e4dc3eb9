// What follows a gate/up tile: the activation, and its result stored as one FP8 group per slot.
#pragma once

#include "cuda/kernels/multiply.cuh"
#include "cuda/kernels/quantize.cuh"
#include "math/activation.h"

namespace moefuse::cuda {

// `column` is within the tile. Columns past I hold other rows' products, and must add nothing.
MOEFUSE_INLINE float activate(const Tile& tile, int column, float gate, float up) {
  constexpr math::ActivationParams kRouted = kExperts.routed.activation;
  constexpr math::ActivationParams kShared = kExperts.shared.activation;
  constexpr bool kRagged =
      kExperts.routed.width % kBlock != 0 || kExperts.shared.width % kBlock != 0;
  const float value = math::activate(gate, up, tile.is_shared() ? kShared : kRouted);
  return kRagged && tile.block * kBlock + column >= tile.expert_width() ? 0.0F : value;
}

MOEFUSE_INLINE GroupPlace intermediate_place(const ExpertsParams& params, const Tile& tile,
                                             int token) {
  return place_of(params.workspace.banks[tile.bank()].intermediate, tile.expert_width(),
                  tile.slots[token], tile.block);
}

// A quad holds all of a token's 128 columns, so nothing leaves the warp's registers.
MOEFUSE_INLINE void store_intermediate(TokenRowSums& sums, const ExpertsParams& params,
                                       BlockState& /*state*/, const Tile& tile) {
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    float values[kBlock / 4];
    float largest = 0.0F;
#pragma unroll
    for (int i = 0; i < kBlock / 4; ++i) {
      values[i] =
          activate(tile, fragment_column(i / 2, i % 2), sums.halves[0].at(lower, i / 2, i % 2),
                   sums.halves[1].at(lower, i / 2, i % 2));
      largest = fmaxf(largest, fabsf(values[i]));
    }
    const math::GroupScale scale = math::group_scale(max_across<4>(largest));
    const bool exists = sums.token(lower) < tile.tokens;
    const GroupPlace place = intermediate_place(params, tile, sums.token(lower));
    if (exists && lane_in_quad() == 0) *place.scale = scale.from_fp8;

#pragma unroll
    for (int part = 0; part < 2; ++part) {
      // Word i holds this lane's two pairs of the part's 16-column piece i.
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* four = values + 16 * part + 4 * i;
        words[i] = narrow_to_fp8(four[0] * scale.to_fp8, four[1] * scale.to_fp8,
                                 four[2] * scale.to_fp8, four[3] * scale.to_fp8);
      }
      transpose_in_quad(words);
      const uint4 piece = {
          __byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
          __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
      if (exists) reinterpret_cast<uint4*>(place.values)[4 * part + lane_in_quad()] = piece;
    }
  }
}

// A token's columns are spread over all eight warps, so they meet in shared memory.
template <int kTokens>
MOEFUSE_INLINE void store_intermediate(WeightRowSums<kTokens>& sums, const ExpertsParams& params,
                                       BlockState& state, const Tile& tile) {
#pragma unroll
  for (int first = 0; first < kTokens; first += kExchangeTokens) {
    if (first >= tile.tokens) break;
    sync_math_warps();  // The exchange's last contents have been read.
#pragma unroll
    for (int i = 0; i < kExchangeTokens / 2; ++i) {
      const int lower = i / 2 % 2;
      const int octet = first / 8 + i / 4;
      state.exchange[sums.token(i / 4, i % 2)][sums.weight_row(lower)] =
          activate(tile, sums.weight_row(lower), sums.halves[0].at(lower, octet, i % 2),
                   sums.halves[1].at(lower, octet, i % 2));
    }
    sync_math_warps();  // Its new contents are complete.

    const int token = threadIdx.x / kLanesPerGroup;
    if (token >= kExchangeTokens) continue;
    const float* mine = &state.exchange[token][threadIdx.x % kLanesPerGroup * kValuesPerLane];
    const auto values =
        Packed<Element::kF32, kValuesPerLane>::load<true>(reinterpret_cast<const char*>(mine));
    quantize_group(values, intermediate_place(params, tile, first + token),
                   first + token < tile.tokens);
  }
}

}  // namespace moefuse::cuda
