// The main loop on mma, for BF16 tokens. The tensor cores keep the sums, in order of depth.
#pragma once

#include "cuda/kernels/epilogue/sums.cuh"
#include "cuda/kernels/tiles/operands.cuh"

namespace moefuse::cuda {

// One step, for the tile's first `kOctets` octets of tokens.
template <int kOctets, typename F, typename Operands, int kTokens, bool kSplit>
MOEFUSE_INLINE void add_step(WeightRowSums<kTokens, kSplit>& sums, Operands& operands,
                             const Stage& stage, TokenRows<F> rows, int step_in_stage,
                             uint32_t lane) {
  const auto [token, second] = place_in_b(lane);
  // Given a whole step, ptxas decodes so far ahead that these spill without Hopper's registers.
  constexpr bool kIsTight =
      !kIsHopper && F::kIsPacked && (kTokens > 32 || F::kKind.has_zero_points);
  constexpr int kSlices = F::kStepDepth / kSliceDepth;
  constexpr int kUnroll = !kIsTight ? kSlices : F::kKind.has_zero_points ? 1 : kSlices / 2;
#pragma unroll kUnroll
  for (int index = 0; index < kSlices; ++index) {
    const Slice slice = operands.decode(stage, index);
#pragma unroll
    for (int i = 0; i < kSliceProducts; ++i) {
      const int product = index * kSliceProducts + i;
      const uint4& vector = stage.weights[0].vector(token, product % kProductsInRow * 2 + second);
      const uint32_t address =
          shared_address(&vector) + rows.offset(step_in_stage, product / kProductsInRow);
      RegisterOperand b;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (octet % 2 == 0) b = load_operand(address + octet * sizeof(SwizzledRows<8>));
#pragma unroll
        for (int half = 0; half < (kSplit ? 1 : kHalves); ++half) {
          mma_bf16(&sums.halves[half].at(0, octet, 0), slice.halves[half][i],
                   b.words[octet % 2 * 2], b.words[octet % 2 * 2 + 1]);
        }
      }
    }
  }
}

// For a warp that has no rows in the tile, which then leaves its scheduler to the others.
MOEFUSE_INLINE void skip_stages(StageReader& stage, int steps, int per_stage) {
  for (; steps > 0; steps -= per_stage, stage.advance()) {
    stage.wait_without_wgmma();
    stage.release();
  }
}

// No warp waits for another. So Hopper too has it for few tokens, where the decoding sets the pace.
template <typename F, int kOctets, typename Operands, int kTokens, bool kSplit>
MOEFUSE_INLINE void multiply_on_mma(WeightRowSums<kTokens, kSplit>& sums, Operands operands,
                                    StageReader& stage, int steps, int per_stage) {
  constexpr bool kIsNarrow = kTokens <= kMaxNarrowTokens;
  const TokenRows<F> rows(per_stage);
  // A narrow tile has the registers to keep it, and no time to read it anew.
  const uint32_t lane = lane_index();
#pragma unroll 1
  for (; steps > 0; steps -= per_stage, stage.advance()) {
    operands.prepare(per_stage);
    stage.wait_without_wgmma();
    const int count = kIsNarrow ? steps_in_stage<F>(steps, per_stage) : 1;
    if (kSplit && count == 2) {
      // A split tile leaves too few warps to hide each other's latencies, so its steps overlap.
      Operands second = operands;
      operands.load(stage.current(), 0);
      second.load(stage.current(), 1);
      add_step<kOctets>(sums, operands, stage.current(), TokenRows<F>(2), 0, lane);
      add_step<kOctets>(sums, second, stage.current(), TokenRows<F>(2), 1, lane);
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        operands.load(stage.current(), i);
        add_step<kOctets>(sums, operands, stage.current(), rows, i,
                          kIsNarrow ? lane : lane_index());
      }
    }
    // With one step there is no loop or branch to end, and ptxas would release before the last
    // loads are used.
    if constexpr (!F::kIsPacked) fence_async_proxy();
    stage.release();
  }
  if constexpr (kSplit) {
    // The one operand's upper rows were the first half's, and its lower rows the second's.
    Fragment<kMaxNarrowTokens> both = sums.halves[0];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sums.halves[half].for_each(
          [&](float& sum, int, int octet, int odd) { sum = both.at(half, octet, odd); });
    }
  }
}

}  // namespace moefuse::cuda
