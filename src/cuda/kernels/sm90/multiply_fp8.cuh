// The main loop for FP8 weights and tokens, in both orientations.
//
// Each step's product starts from zero on the tensor cores, and is then added to the FP32 sum as
// fma(weight scale * token scale, product, sum). Both orientations do exactly that at every
// width, which is why a token's bits do not depend on the tile that it lands in.
#pragma once

#include "cuda/kernels/epilogue/sums.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "cuda/kernels/tiles/stages.cuh"

namespace moefuse::cuda {

// `scale(lower, octet, odd)` is the product of the two scales for that entry.
template <int kColumns, typename Scale>
MOEFUSE_INLINE void add_scaled(Fragment<kColumns>& sums, Fragment<kColumns>& product, Scale scale) {
  product.pin();
  sums.for_each([&](float& sum, int lower, int octet, int odd) {
    sum = fmaf(scale(lower, octet, odd), product.at(lower, octet, odd), sum);
  });
}

// There are registers for one half's product only. While this warpgroup adds it up, the other has
// the tensor cores. All else that a step needs is done while its own products run.
MOEFUSE_INLINE void multiply_fp8(TokenRowSums& sums, StageReader& reader, int steps) {
  const int first_token = warpgroup_row();
  const int token = opaque(sums.token(0));
  reader.wait();
#pragma unroll 1
  for (; steps > 0; --steps) {
    const StageReader stage = reader;
    reader.advance();
    const SharedOperand tokens(stage.current().tokens, first_token);
    Fragment<kHalfRows> product;

    start_fp8_step(product, tokens, stage.current().weights[0]);
    const float token_scales[2] = {stage.token_scale(token), stage.token_scale(token + 8)};
    const float weight_scales[kHalves] = {stage.weight_scale(0), stage.weight_scale(1)};
    const auto add_half = [&](int half) {
      add_scaled(sums.halves[half], product,
                 [&](int lower, int, int) { return weight_scales[half] * token_scales[lower]; });
    };
    wait_for_products();
    add_half(0);

    start_fp8_step(product, tokens, stage.current().weights[1]);
    if (steps > 1) reader.wait();
    wait_for_products();
    stage.release();
    add_half(1);
  }
}

template <int kTokens>
MOEFUSE_INLINE void multiply_fp8(WeightRowSums<kTokens>& sums, StageReader& stage, int steps) {
  const int first_row = warpgroup_row();
#pragma unroll 1
  for (; steps > 0; --steps, stage.advance()) {
    stage.wait();
    Fragment<kTokens> products[kHalves];
    float weight_scales[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      start_fp8_step(products[half], {stage.current().weights[half], first_row},
                     stage.current().tokens);
      weight_scales[half] = stage.weight_scale(half);
    }
    float token_scales[kTokens / 8][2];
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      token_scales[i / 2][i % 2] = stage.token_scale(sums.token(0, i / 2, i % 2));
    }
    wait_for_products();
    stage.release();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      add_scaled(sums.halves[half], products[half], [&](int, int octet, int odd) {
        return weight_scales[half] * token_scales[octet][odd];
      });
    }
  }
}

}  // namespace moefuse::cuda
