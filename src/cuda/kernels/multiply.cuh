// The main loop, in both orientations.
//
// Each step's product starts from zero on the tensor cores, and is then added to the FP32 sum as
// fma(weight scale * token scale, product, sum). Both orientations do exactly that at every
// width, which is why a token's bits do not depend on the tile that it lands in.
#pragma once

#include "cuda/kernels/block_state.cuh"

namespace moefuse::cuda {

// The usual orientation, for full tiles. Each warp has 16 tokens, and all 256 weight rows as its
// columns.
struct TokenRowSums {
  Fragment<kBlock> halves[kHalves];

  static MOEFUSE_INLINE int token(int lower) { return fragment_row(lower); }
  static MOEFUSE_INLINE int weight_row(int /*lower*/, int octet, int odd) {
    return fragment_column(octet, odd);
  }
};

// Swapped, for few tokens. Each warp has 16 weight rows of each half, and the tokens as its
// columns, so the tile is padded to `kTokens` and not to 128.
template <int kTokens>
struct WeightRowSums {
  Fragment<kTokens> halves[kHalves];

  static MOEFUSE_INLINE int weight_row(int lower, int /*octet*/ = 0, int /*odd*/ = 0) {
    return fragment_row(lower);
  }
  static MOEFUSE_INLINE int token(int octet, int odd) { return fragment_column(octet, odd); }
};

// One full stage, from a math warp's side.
class StageReader {
 public:
  MOEFUSE_INLINE StageReader(BlockState& state, Cursor cursor) : state_(state), cursor_(cursor) {}
  MOEFUSE_INLINE void wait(bool fence) const {
    state_.stage_full[cursor_.stage()].wait(cursor_.lap());
    if (fence)
      fence_async_proxy();  // The gathered tokens were ordinary writes, and wgmma reads them next.
  }

  MOEFUSE_INLINE SharedOperand weights(int half, int first_row = 0) const {
    return {state_.weights[cursor_.stage()][half], first_row};
  }
  MOEFUSE_INLINE SharedOperand tokens(int first_row = 0) const {
    return {state_.tokens[cursor_.stage()], first_row};
  }
  MOEFUSE_INLINE float weight_scale(int half) const {
    return state_.weight_scales[cursor_.stage()][half];
  }
  MOEFUSE_INLINE float token_scale(int token) const {
    return state_.token_scales[cursor_.scale_piece()][token][cursor_.scale_in_piece()];
  }
  MOEFUSE_INLINE void release() const { state_.stage_empty[cursor_.stage()].arrive_as_warp(); }

  BlockState& state_;
  Cursor cursor_;
};

// `scale(lower, octet, odd)` is the product of the two scales for that entry.
template <int kColumns, typename Scale>
MOEFUSE_INLINE void add_scaled(Fragment<kColumns>& sums, Fragment<kColumns>& product, Scale scale) {
  product.pin();
#pragma unroll
  for (int octet = 0; octet < sums.kOctets; ++octet) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& sum = sums.at(i / 2, octet, i % 2);
      sum = fmaf(scale(i / 2, octet, i % 2), product.at(i / 2, octet, i % 2), sum);
    }
  }
}

// There are registers for one half's product only. While this warpgroup adds it up, the other
// one has the tensor cores.
MOEFUSE_INLINE void multiply_step(TokenRowSums& sums, const StageReader& stage, int group_row) {
  Fragment<kBlock> product;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    start_fp8_block(product, stage.tokens(group_row), stage.weights(half));
    const float scales[2] = {stage.weight_scale(half) * stage.token_scale(sums.token(0)),
                             stage.weight_scale(half) * stage.token_scale(sums.token(1))};
    wait_for_products();
    if (half == kHalves - 1) stage.release();
    add_scaled(sums.halves[half], product, [&](int lower, int, int) { return scales[lower]; });
  }
}

template <int kTokens>
MOEFUSE_INLINE void multiply_step(WeightRowSums<kTokens>& sums, const StageReader& stage,
                                  int group_row) {
  constexpr int kAtOnce = kTokens <= 64 ? kHalves : 1;
  float token_scales[kTokens / 8][2];
#pragma unroll
  for (int first = 0; first < kHalves; first += kAtOnce) {
    Fragment<kTokens> products[kAtOnce];
    float weight_scales[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      start_fp8_block(products[i], stage.weights(first + i, group_row), stage.tokens());
      weight_scales[i] = stage.weight_scale(first + i);
    }
    if (first == 0) {
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        token_scales[i / 2][i % 2] = stage.token_scale(sums.token(i / 2, i % 2));
      }
    }
    wait_for_products();
    if (first + kAtOnce == kHalves) stage.release();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      add_scaled(sums.halves[first + i], products[i], [&](int, int octet, int odd) {
        return weight_scales[i] * token_scales[octet][odd];
      });
    }
  }
}

template <typename Sums>
MOEFUSE_INLINE void multiply(Sums& sums, BlockState& state, Cursor& cursor, int steps) {
  const int group_row = warp_index() / kWarpgroupWarps * kWarpgroupRows;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    const StageReader stage(state, cursor);
    stage.wait(true);
    multiply_step(sums, stage, group_row);
  }
  cursor.end_tile();
}

}  // namespace moefuse::cuda
