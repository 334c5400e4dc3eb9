// What follows a gate/up tile: the activation, and its result stored as the down tiles' input.
// A slot gets one group of 128 columns from it, or two where there is no gate.
#pragma once

#include "cuda/kernels/epilogue/sums.cuh"
#include "cuda/kernels/formats/rows.cuh"
#include "math/activation.h"

namespace moefuse::cuda {

template <typename F>
MOEFUSE_INLINE float activate(float gate, float up) {
  constexpr ActivationConfig kActivation = F::kKind.activation;
  switch (kActivation.formula) {
    case ActivationKind::kGeGlu:
      return math::gelu(gate) * up;
    case ActivationKind::kGeGluTanh:
      return math::gelu_tanh(gate) * up;
    case ActivationKind::kRelu2:
      return math::relu_squared(up);
    case ActivationKind::kSitu:
      return math::situ(gate, up, kActivation.gate_cap, kActivation.up_cap);
    case ActivationKind::kSwiGlu:
      break;
  }
  return math::activate(gate, up, kActivation.swiglu);
}

// The group whose up rows are half `half` of the tile.
template <typename F, typename Sums>
struct IntermediateGroup {
  MOEFUSE_INLINE float value(int lower, int octet, int odd,
                             uint32_t thread = thread_index()) const {
    constexpr bool kHasRaggedWidth =
        kExperts.routed.width % kHalfRows != 0 || kExperts.shared.width % kHalfRows != 0;
    const float result =
        activate<F>(sums.halves[0].at(lower, octet, odd), sums.halves[half].at(lower, octet, odd));
    // Rows past I were read as zero bytes, which in some formats are not zeros.
    const int column = F::first_row(tile, half) + sums.weight_row(lower, octet, odd, thread);
    return kHasRaggedWidth && column >= tile.expert_width() ? 0.0F : result;
  }

  MOEFUSE_INLINE GroupPlace place(const LayerParams& params, int token) const {
    return place_of(params.workspace.banks[tile.bank()].intermediate, F::kRows, tile.expert_width(),
                    tile.slots[token], F::first_row(tile, half) / kHalfRows);
  }

  Sums& sums;
  const Tile& tile;
  int half;
};

template <typename F>
MOEFUSE_INLINE void store_in_bf16(IntermediateGroup<F, TokenRowSums> group,
                                  const LayerParams& params) {
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const bool exists = TokenRowSums::token(lower) < group.tile.tokens;
    const GroupPlace place = group.place(params, TokenRowSums::token(lower));
#pragma unroll
    for (int first = 0; first < kHalfRows / 8; first += 4) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = narrow_pair(group.value(lower, first + i, 0), group.value(lower, first + i, 1),
                               DType::kBF16);
      }
      transpose_in_quad(pairs);
      if (exists) place.vectors[first + lane_in_quad()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
}

template <typename F>
MOEFUSE_INLINE void store_in_fp8(IntermediateGroup<F, TokenRowSums> group,
                                 const LayerParams& params) {
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    float values[kHalfRows / 4];
    float largest = 0.0F;
#pragma unroll
    for (int i = 0; i < kHalfRows / 4; ++i) {
      values[i] = group.value(lower, i / 2, i % 2);
      largest = fmaxf(largest, fabsf(values[i]));
    }
    const math::GroupScale scale = math::group_scale(max_across<4>(largest));
    const bool exists = TokenRowSums::token(lower) < group.tile.tokens;
    const GroupPlace place = group.place(params, TokenRowSums::token(lower));
    if (exists && lane_in_quad() == 0) *place.scale = scale.from_fp8;

    store_quad_in_fp8(values, scale.to_fp8, place, exists);
  }
}

// A quad holds all of a token's 128 columns, so nothing leaves the warp's registers.
template <typename F>
MOEFUSE_INLINE void store(IntermediateGroup<F, TokenRowSums> group, const LayerParams& params,
                          Relay& /*relay*/) {
  static_assert(!F::kIsPacked, "both stores keep the columns in their own order");
  if constexpr (is_fp8(F::kRows)) {
    store_in_fp8(group, params);
  } else {
    store_in_bf16(group, params);
  }
}

// A token's columns are spread over all eight warps, so they meet in shared memory. The warpgroups
// take its rounds' tokens by turns. Nothing else happens between two barriers, where every latency
// would be paid once for each round.
template <typename F, int kTokens, bool kSplit>
MOEFUSE_INLINE void store(IntermediateGroup<F, WeightRowSums<kTokens, kSplit>> group,
                          const LayerParams& params, Relay& relay) {
  using Values = Packed<DType::kF32, kValuesPerLane>;
  constexpr int kRounds = kTokens / kRelayTokens;
  constexpr int kTakers = kMathThreads / kLanesPerGroup / kRelayTokens;
  constexpr int kTurns = ceil_div(kRounds, kTakers);
  // Or its places in the relay are worked out once, and spilled in the widest main loops.
  const uint32_t thread = opaque(thread_index());
  // Unless ptxas sees that whole warps branch on it, it keeps the main loops out of uniform
  // registers.
  const int taker = warp_index() / (kMathWarps / kTakers);
  const int token = thread / kLanesPerGroup;
  const float* const mine =
      &relay[token % kRelayTokens][first_column_in_group(F::kRows, thread % kWarpSize)];

  Fragment<kTokens> results;
  results.for_each([&](float& result, int lower, int octet, int odd) {
    result = group.value(lower, octet, odd, thread);
  });
  Values taken[kTurns] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    sync_math_warps();  // The relay's last contents have been read.
#pragma unroll
    for (int i = 0; i < kRelayTokens / 2; ++i) {
      const int lower = i / 2 % 2;
      relay[fragment_column(i / 4, i % 2, thread)][fragment_row(lower, thread)] =
          results.at(lower, round * kRelayTokens / 8 + i / 4, i % 2);
    }
    sync_math_warps();  // Its new contents are complete.
    if (kRounds == 1 && taker > 0) return;
    if (kRounds == 1 || round % kTakers == taker)
      taken[round / kTakers] = Values::template load<true>(reinterpret_cast<const char*>(mine));
  }

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int own = turn * kTakers * kRelayTokens + token;
    const GroupPlace place = group.place(params, own);
    const bool exists = own < group.tile.tokens;
    if constexpr (kSplit) {
      const int side = group.tile.split_side();
      const uint32_t warps = exists ? group.tile.warps : 0;
      store_part_of_group<F::kRows>(taken[turn], place, [&](int column) {
        return column / 8 % 2 == side && (warps >> column / kWarpRows) % 2 != 0;
      });
    } else {
      store_group<F::kRows>(taken[turn], place, exists);
    }
  }
}

template <typename F, typename Sums>
MOEFUSE_INLINE void store_intermediate(Sums& sums, const LayerParams& params, Relay& relay,
                                       const Tile& tile) {
#pragma unroll
  for (int half = F::kHasGate ? 1 : 0; half < kHalves; ++half) {
    if (!F::kHasGate && F::first_row(tile, half) >= tile.expert_width()) break;
    store(IntermediateGroup<F, Sums>{sums, tile, half}, params, relay);
  }
}

}  // namespace moefuse::cuda
