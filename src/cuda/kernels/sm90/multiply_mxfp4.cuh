// The main loops for MXFP4 weights and FP8 tokens. The weights become e5m2: in registers for few
// tokens, and in the stage itself for many.
//
// Each row has a base, which its first step sets. A group's scale over that base goes into its
// weights. As in multiply_fp8.cuh, a step's product starts from zero, and both loops add it as
// fma(token scale, product, sum). finish_mxfp4.cuh then applies the bases, and adds the strays:
// groups whose scale lies too far from their base, which count as zeros here.
#pragma once

#include "cuda/kernels/formats/four_bit_as_fp8.cuh"
#include "cuda/kernels/sm90/multiply_fp8.cuh"
#include "cuda/kernels/tiles/scales.cuh"

namespace moefuse::cuda {

// A thread's share of one step of a half: a group of its upper row, and one of its lower.
struct HalfGroups {
  Codes codes[2];
  uint32_t scales[2];
};

// Reads the groups of a thread's four rows.
template <typename F>
class RowLevels {
 public:
  MOEFUSE_INLINE RowLevels(const LayerParams& params, const Tile& tile, const StageReader& stage,
                           int steps_per_stage)
      : steps_per_stage_(steps_per_stage),
        layout_(steps_per_stage),
        first_codes_(
            opaque(layout_.codes(fragment_row(0)) + lane_in_quad() * uint32_t{sizeof(Codes)})),
        scales_(params, tile, {tile, true}, steps_per_stage) {
    scales_.prepare(0);
    stage.wait_without_wgmma();
#pragma unroll
    for (int i = 0; i < ThreadRows<false>::kCount; ++i) {
      const float largest = max_across<4>(scales_.get(stage.current(), 0, i).scale);
      // The bounds keep the sums far inside FP32's range, and make a NaN a stray.
      lowest_ |= (static_cast<int>(fminf(fmaxf(largest, 64.0F), 160.0F)) - kLevelOfLargest)
                 << 8 * i;
    }
  }

  MOEFUSE_INLINE int steps_per_stage() const { return steps_per_stage_; }
  // Before each stage.
  MOEFUSE_INLINE void prepare() { scales_.prepare(steps_per_stage_); }

  // Past the end of a matrix the codes are zeros, so any scale will do.
  MOEFUSE_INLINE HalfGroups read(const Stage& stage, int step_in_stage, int half) const {
    const char* const first =
        reinterpret_cast<const char*>(&stage.weights[step_in_stage]) + first_codes_;
    HalfGroups groups;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      groups.scales[lower] = scales_.get_unchecked(stage, step_in_stage, 2 * half + lower);
      groups.codes[lower] =
          *reinterpret_cast<const Codes*>(first + layout_.codes(half * kHalfRows + 8 * lower));
    }
    return groups;
  }

  // A group of zeros is no stray, since padding often has scales of 0.
  MOEFUSE_INLINE E5m2Decoder decoder_for(const HalfGroups& groups, int half, int lower) {
    const E5m2Decoder decoder(add_byte(groups.scales[lower], lowest_, 2 * half + lower, -1));
    lost_bits_ |= decoder.lost_bits(groups.codes[lower]);
    return decoder;
  }

  MOEFUSE_INLINE bool has_strays() const { return (lost_bits_ & kMagnitudeBits) != 0; }
  // The scale that stands at level 0.
  MOEFUSE_INLINE uint32_t lowest(int row) const { return lowest_ >> 8 * row & 0xFFU; }

 private:
  // A row's later groups may be 2^10 times as large as its first ones, or 2^16 times as small.
  static constexpr int kLevelOfLargest = 16;

  int steps_per_stage_;
  PackedRows<F> layout_;
  uint32_t first_codes_;
  StagedScales<F> scales_;
  // A byte for each row.
  uint32_t lowest_ = 0;
  uint32_t lost_bits_ = 0;
};

// Tells the math warps that all have expanded their rows of a half.
class Expansion {
 public:
  MOEFUSE_INLINE void init() {
    for (Barrier& barrier : done_) barrier.init(kMathWarps);
  }

  MOEFUSE_INLINE void finish(int half) {
    fence_async_proxy();  // Those rows and the gathered tokens were ordinary writes.
    done_[half].arrive_as_warp();
  }

  // `number` counts the steps that the block has expanded.
  MOEFUSE_INLINE void wait(int half, uint32_t number) { done_[half].wait(number); }

 private:
  Barrier done_[kHalves];
};

// Writes a thread's groups back to their stage as e5m2, over the codes of its warpgroup.
class Expander {
 public:
  MOEFUSE_INLINE Expander() : first_row_(warpgroup_row()) {
    const uint32_t thread = opaque(thread_index());
    const uint32_t row = thread / kWarpSize * kWarpRows + thread % 8;
    place_ = opaque(row * SwizzledRows<8>::kRowBytes + (thread / 8 % 4 ^ thread % 8) * 16);
  }

  template <typename F>
  MOEFUSE_INLINE void write(const Stage& stage, int half, const HalfGroups& groups,
                            RowLevels<F>& levels) const {
    sync_warpgroup(first_row_);  // It has read all its codes and scales.
    const uint32_t place = shared_address(&stage) + place_;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const E5m2Decoder decode = levels.decoder_for(groups, half, lower);
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        const uint2 first = decode(groups.codes[lower].words[word]);
        const uint2 second = decode(groups.codes[lower].words[word + 1]);
        store_operand(
            (place ^ 32 * word) + half * sizeof(stage.weights[0]) + lower * sizeof(SwizzledRows<8>),
            {first.x, first.y, second.x, second.y});
      }
    }
  }

 private:
  int first_row_;
  // Of this lane's row in a `store_operand`.
  uint32_t place_;
};

// While a half is multiplied, the warps expand that half of the next step. One warp's instructions
// set the pace, so its loads come early and its fence late, where neither has to wait.
template <typename F>
MOEFUSE_INLINE void multiply_mxfp4(TokenRowSums& sums, RowLevels<F>& levels, StageReader& reader,
                                   Expansion& expansion, int steps) {
  const int first_token = warpgroup_row();
  const Expander expander;
  levels.prepare();
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    expander.write(reader.current(), half, levels.read(reader.current(), 0, half), levels);
    expansion.finish(half);
  }
#pragma unroll 1
  for (; steps > 0; --steps) {
    const StageReader stage = reader;
    const uint32_t number = reader.count_expansion();
    reader.advance();
    levels.prepare();
    if (steps > 1) reader.wait_without_wgmma();
    // After the last step, what is read goes unused.
    const Stage& next = steps > 1 ? reader.current() : stage.current();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const HalfGroups groups = levels.read(next, 0, half);
      Fragment<kHalfRows> product;
      expansion.wait(half, number);
      start_fp8_step<Fp8Kind::kE5m2>(product, {stage.current().tokens, first_token},
                                     stage.current().weights[half]);
      if (steps > 1) expander.write(next, half, groups, levels);
      const float scales[2] = {stage.row_token_scale(0), stage.row_token_scale(1)};
      wait_for_products();
      add_scaled(sums.halves[half], product, [&](int lower, int, int) { return scales[lower]; });
      if (steps > 1) expansion.finish(half);
    }
    stage.release();
  }
}

template <int kTokens, typename F>
MOEFUSE_INLINE void start_half(Fragment<kTokens>& product, RowLevels<F>& levels, const Stage& stage,
                               int step_in_stage, int half) {
  const HalfGroups groups = levels.read(stage, step_in_stage, half);
  const E5m2Decoder decoders[2] = {levels.decoder_for(groups, half, 0),
                                   levels.decoder_for(groups, half, 1)};
  RegisterOperand weights[kProductsInRow];
#pragma unroll
  for (int i = 0; i < kProductsInRow; ++i) {
    const uint2 upper = decoders[0](groups.codes[0].words[i]);
    const uint2 lower = decoders[1](groups.codes[1].words[i]);
    weights[i] = {{upper.x, lower.x, upper.y, lower.y}};
    weights[i].pin();
  }
  const SharedOperand tokens(stage.tokens, step_in_stage * kMaxNarrowTokens);
  begin_products();
#pragma unroll
  for (int i = 0; i < kProductsInRow; ++i)
    wgmma_e5m2_a(product, weights[i], tokens.descriptor(i), i > 0);
  commit_products();
}

// The second half is decoded while the first is multiplied.
template <typename F, int kTokens>
MOEFUSE_INLINE void multiply_mxfp4(WeightRowSums<kTokens>& sums, RowLevels<F>& levels,
                                   StageReader& stage, Expansion& /*expansion*/, int steps) {
  const int per_stage = levels.steps_per_stage();
#pragma unroll 1
  for (; steps > 0; steps -= per_stage, stage.advance(per_stage)) {
    levels.prepare();
    stage.wait();
#pragma unroll 1
    for (int i = 0; i < min(steps, per_stage); ++i) {
      Fragment<kTokens> products[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        start_half(products[half], levels, stage.current(), i, half);
      float scales[kTokens / 8][2];
#pragma unroll
      for (int j = 0; j < kTokens / 4; ++j)
        scales[j / 2][j % 2] = stage.token_scale(sums.token(0, j / 2, j % 2), i);
      wait_for_products();
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        add_scaled(sums.halves[half], products[half],
                   [&](int, int octet, int odd) { return scales[octet][odd]; });
      }
    }
    stage.release();
  }
}

}  // namespace moefuse::cuda
