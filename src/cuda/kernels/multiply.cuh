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

// The ring of stages, from a math warp's side.
class StageReader {
 public:
  MOEFUSE_INLINE StageReader(const ExpertsParams& params, BlockState& state)
      : state_(&state),
        lane_(opaque(lane_index())),
        row_(opaque(fragment_row(0))),
        releases_(lane_ < cluster_blocks(params)) {}

  MOEFUSE_INLINE void wait() const {
    state_->stage_full[cursor_.stage()].wait(cursor_.lap());
    fence_async_proxy();  // The gathered tokens were ordinary writes, and wgmma reads them next.
  }

  MOEFUSE_INLINE SharedOperand weights(int half, int first_row = 0) const {
    return {state_->weights[cursor_.stage()][half], first_row};
  }
  MOEFUSE_INLINE SharedOperand tokens(int first_row = 0) const {
    return {state_->tokens[cursor_.stage()], first_row};
  }
  MOEFUSE_INLINE float weight_scale(int half) const {
    return state_->weight_scales[cursor_.stage()][half];
  }
  MOEFUSE_INLINE float token_scale(int token) const {
    return state_->token_scales[cursor_.scale_piece()][token][cursor_.scale_in_piece()];
  }
  MOEFUSE_INLINE float row_token_scale(int lower) const { return token_scale(row_ + 8 * lower); }

  // Tells each block that writes to this stage: lane r tells block r.
  MOEFUSE_INLINE void release() const {
    __syncwarp();
    if (releases_) state_->stage_empty[cursor_.stage()].arrive_in_block(lane_);
  }

  MOEFUSE_INLINE void advance() { cursor_.advance(); }
  MOEFUSE_INLINE void end_tile() { cursor_.end_tile(); }

 private:
  BlockState* state_;
  Cursor cursor_;
  uint32_t lane_;
  uint32_t row_;
  bool releases_;
};

MOEFUSE_INLINE int warpgroup_row() { return warp_index() / kWarpgroupWarps * kWarpgroupRows; }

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

// There are registers for one half's product only. While this warpgroup adds it up, the other has
// the tensor cores. All else that a step needs is done while its own products run.
MOEFUSE_INLINE void multiply(TokenRowSums& sums, StageReader& reader, int steps) {
  const int first_token = warpgroup_row();
  reader.wait();
#pragma unroll 1
  for (; steps > 0; --steps) {
    const StageReader stage = reader;
    reader.advance();
    const SharedOperand tokens = stage.tokens(first_token);
    Fragment<kBlock> product;

    start_fp8_block(product, tokens, stage.weights(0));
    const float token_scales[2] = {stage.row_token_scale(0), stage.row_token_scale(1)};
    const float weight_scales[kHalves] = {stage.weight_scale(0), stage.weight_scale(1)};
    const auto add_half = [&](int half) {
      add_scaled(sums.halves[half], product,
                 [&](int lower, int, int) { return weight_scales[half] * token_scales[lower]; });
    };
    wait_for_products();
    add_half(0);

    start_fp8_block(product, tokens, stage.weights(1));
    if (steps > 1) reader.wait();
    wait_for_products();
    stage.release();
    add_half(1);
  }
}

template <int kTokens>
MOEFUSE_INLINE void multiply(WeightRowSums<kTokens>& sums, StageReader& stage, int steps) {
  constexpr int kAtOnce = kTokens <= 64 ? kHalves : 1;
  const int first_row = warpgroup_row();
#pragma unroll 1
  for (; steps > 0; --steps, stage.advance()) {
    stage.wait();
    float token_scales[kTokens / 8][2];
#pragma unroll
    for (int first = 0; first < kHalves; first += kAtOnce) {
      Fragment<kTokens> products[kAtOnce];
      float weight_scales[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        start_fp8_block(products[i], stage.weights(first + i, first_row), stage.tokens());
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
}

}  // namespace moefuse::cuda
