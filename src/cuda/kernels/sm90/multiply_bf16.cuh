// The main loops for BF16 tokens. wgmma reads plain BF16 weights in the stage, and those of any
// other format become its register operand.
//
// The tensor cores keep the sums, and add the products in order of depth at every width.
#pragma once

#include "cuda/kernels/ptx/wgmma.cuh"
#include "cuda/kernels/tiles/multiply_mma.cuh"

namespace moefuse::cuda {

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
    operands.load(stage.current(), 0);
#pragma unroll
    for (int index = 0; index < kSlices; ++index) {
      // The slice before the last gives up its registers.
      if (index >= 2) wait_for_products<1>();
      Slice slice = operands.decode(stage.current(), index);
#pragma unroll
      for (int i = 0; i < kHalves * kSliceProducts; ++i) slice.halves[i % 2][i / 2].pin();
      begin_products();
#pragma unroll
      for (int i = 0; i < kSliceProducts; ++i) {
        const int product = index * kSliceProducts + i;
        const SharedOperand tokens(stage.current().weights[0],
                                   TokenRows<F>(1).row(0, product / kProductsInRow));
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

// For weights that wgmma can read as they lie.
template <int kTokens>
MOEFUSE_INLINE void multiply_in_stage(WeightRowSums<kTokens>& sums, StageReader& stage, int steps) {
  const int first_row = warpgroup_row();
#pragma unroll
  for (auto& half : sums.halves) half.pin();
#pragma unroll 1
  for (; steps > 0; --steps, stage.advance()) {
    stage.wait();
    begin_products();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      add_bf16_step(sums.halves[half], {stage.current().weights[half], first_row},
                    stage.current().tokens);
    }
    commit_products();
    wait_for_products();
    stage.release();
  }
#pragma unroll
  for (auto& half : sums.halves) half.pin();
}

// Wide tiles of such weights. A step's products are started before the last step's have ended.
template <typename F>
MOEFUSE_INLINE void multiply_bf16(TokenRowSums& sums, const LayerParams& /*params*/,
                                  StageReader& reader, const Tile& /*tile*/, int steps) {
  const int first_token = warpgroup_row();
  StageReader last = reader;
#pragma unroll
  for (auto& half : sums.halves) half.pin();
#pragma unroll 1
  for (int step = 0; step < steps; ++step, reader.advance()) {
    reader.wait();
    const SharedOperand tokens(reader.current().tokens, first_token);
    const SharedOperand weights(reader.current().weights[0]);
    begin_products();
#pragma unroll
    for (int i = 0; i < kProductsInRow; ++i)
      wgmma_bf16(sums.halves, tokens.descriptor(i), weights.descriptor(i));
    commit_products();
    wait_for_products<1>();
    if (step > 0) last.release();
    last = reader;
  }
  wait_for_products();
  last.release();
#pragma unroll
  for (auto& half : sums.halves) half.pin();
}

template <typename F, int kTokens, bool kSplit>
MOEFUSE_INLINE void multiply_bf16(WeightRowSums<kTokens, kSplit>& sums, const LayerParams& params,
                                  StageReader& stage, const Tile& tile, int steps) {
  const int per_stage = uniform(F::steps_per_stage(tile));
  if ((kHasRaggedTiles && uniform(F::first_row(tile, 0) + warpgroup_row() >= tile.weight_rows())) ||
      (kSplit && !uniform(tile.has_warp(warp_index())))) {
    return skip_stages(stage, steps, per_stage);
  }
  if constexpr (F::kKind.lies_as_wgmma_reads()) {
    multiply_in_stage(sums, stage, steps);
  } else {
    const auto operands = operands_for<F, kTokens, kSplit>(params, tile);
    if constexpr (kTokens > kMaxNarrowTokens) {
      multiply_on_wgmma<F>(sums, operands, stage, steps);
    } else if (F::kIsPacked && uniform(tile.tokens) <= 8) {
      multiply_on_mma<F, 1>(sums, operands, stage, steps, per_stage);
    } else {
      multiply_on_mma<F, 2>(sums, operands, stage, steps, per_stage);
    }
    apply_gains(sums, operands);
  }
}

}  // namespace moefuse::cuda
