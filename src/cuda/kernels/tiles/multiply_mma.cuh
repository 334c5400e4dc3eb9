// The main loop on mma, for BF16 tokens. The tensor cores keep the sums, in order of depth.
#pragma once

#include "cuda/kernels/epilogue/sums.cuh"
#include "cuda/kernels/tiles/operands.cuh"

namespace moefuse::cuda {

// One step of a narrow tile, for its first `kOctets` octets of tokens.
template <int kOctets, typename F, typename Operands, bool kSplit>
MOEFUSE_INLINE void add_step(WeightRowSums<kMaxNarrowTokens, kSplit>& sums,
                             const Operands& operands, const Stage& stage, TokenRows<F> rows,
                             int step_in_stage) {
  // A load brings both words of B for both octets.
  const uint32_t token = lane_index() / 16 * 8 + lane_index() % 8;
  const uint32_t second = lane_index() / 8 % 2;
#pragma unroll
  for (int index = 0; index < F::kStepDepth / kSliceDepth; ++index) {
    const Slice slice = operands.decode(stage, index);
#pragma unroll
    for (int i = 0; i < kSliceProducts; ++i) {
      const int product = index * kSliceProducts + i;
      const uint4& vector = stage.weights[0].vector(token, product % kProductsInRow * 2 + second);
      const RegisterOperand b = load_operand(shared_address(&vector) +
                                             rows.offset(step_in_stage, product / kProductsInRow));
#pragma unroll
      for (int n = 0; n < kOctets * kHalves; n += kSplit ? 2 : 1) {
        mma_bf16(&sums.halves[n % 2].at(0, n / 2, 0), slice.halves[n % 2][i], b.words[n / 2 * 2],
                 b.words[n / 2 * 2 + 1]);
      }
    }
  }
}

// For few tokens, where the decoding sets the pace. On mma no warp waits for another.
template <typename F, int kOctets, typename Operands, bool kSplit>
MOEFUSE_INLINE void multiply_on_mma(WeightRowSums<kMaxNarrowTokens, kSplit>& sums,
                                    Operands operands, StageReader& stage, int steps,
                                    int per_stage) {
  const TokenRows<F> rows(per_stage);
#pragma unroll 1
  for (; steps > 0; steps -= per_stage, stage.advance()) {
    operands.prepare(per_stage);
    stage.wait_without_wgmma();
#pragma unroll 1
    for (int i = 0; i < steps_in_stage<F>(steps, per_stage); ++i) {
      operands.load(stage.current(), i);
      add_step<kOctets>(sums, operands, stage.current(), rows, i);
    }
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
