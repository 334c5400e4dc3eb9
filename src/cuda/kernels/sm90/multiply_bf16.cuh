// The main loops for BF16 tokens, with weights of any format as the register operand.
//
// The tensor cores keep the sums, and add the products in order of depth at every width.
#pragma once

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
      const uint4& vector = stage.tiles[0].vector(token, product % kProductsInRow * 2 + second);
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
      operands.load(stage.operands(), i);
      add_step<kOctets>(sums, operands, stage.operands(), rows, i);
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

// Each slice is decoded while the one before it is multiplied. While a warpgroup waits for its
// step's last products, the other has the tensor cores.
template <typename F, typename Operands, int kTokens>
MOEFUSE_INLINE void multiply_on_wgmma(WeightRowSums<kTokens>& sums, Operands operands,
                                      StageReader& stage, int steps) {
  constexpr int kSlices = F::kStepDepth / kSliceDepth;
#pragma unroll
  for (auto& half : sums.halves) half.pin();
#pragma unroll 1
  for (; steps > 0; --steps, stage.advance()) {
    operands.prepare(1);
    stage.wait();
    operands.load(stage.operands(), 0);
#pragma unroll
    for (int index = 0; index < kSlices; ++index) {
      // The slice before the last gives up its registers.
      if (index >= 2) wait_for_products<1>();
      Slice slice = operands.decode(stage.operands(), index);
#pragma unroll
      for (int i = 0; i < kHalves * kSliceProducts; ++i) slice.halves[i % 2][i / 2].pin();
      begin_products();
#pragma unroll
      for (int i = 0; i < kSliceProducts; ++i) {
        const int product = index * kSliceProducts + i;
        const SharedOperand tokens(stage.operands().template tokens<F>(product / kProductsInRow));
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          wgmma_bf16(sums.halves[half], slice.halves[half][i],
                     tokens.descriptor(product % kProductsInRow));
        }
      }
      commit_products();
    }
    wait_for_products();
    stage.release();
  }
#pragma unroll
  for (auto& half : sums.halves) half.pin();
}

template <typename F, int kTokens, bool kSplit>
MOEFUSE_INLINE void multiply_bf16(WeightRowSums<kTokens, kSplit>& sums, const LayerParams& params,
                                  StageReader& stage, const Tile& tile, int steps) {
  constexpr bool kRagged =
      (kHidden | kExperts.routed.width | kExperts.shared.width) % kHalfRows != 0;
  const int per_stage = uniform(F::steps_per_stage(tile));
  if (kRagged && uniform(F::first_row(tile, 0) + warpgroup_row() >= tile.weight_rows())) {
    // The warpgroup's rows all lie past the end, so it leaves the schedulers to the other.
    for (; steps > 0; steps -= per_stage, stage.advance()) {
      stage.wait_without_wgmma();
      stage.release();
    }
    return;
  }
  const auto operands = [&] {
    if constexpr (F::kIsPacked) {
      constexpr int kMostSteps = kTokens == kMaxNarrowTokens ? 2 : 1;
      return PackedOperands<F, kSplit, kMostSteps>(params, tile);
    } else {
      return PlainOperands<F>(tile);
    }
  }();
  if constexpr (kTokens > kMaxNarrowTokens) {
    multiply_on_wgmma<F>(sums, operands, stage, steps);
  } else if (F::kIsPacked && uniform(tile.tokens) <= 8) {
    multiply_on_mma<F, 1>(sums, operands, stage, steps, per_stage);
  } else {
    multiply_on_mma<F, 2>(sums, operands, stage, steps, per_stage);
  }
#pragma unroll
  for (auto& half : sums.halves) {
    half.for_each([&](float& sum, int, int, int) { sum *= operands.kGain; });
  }
}

}  // namespace moefuse::cuda
