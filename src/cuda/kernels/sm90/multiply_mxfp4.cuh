// The main loop for MXFP4 weights and FP8 tokens. The weights become e5m2 in registers.
//
// Each row has a base, which its first step sets. A group's scale over that base goes into its
// weights. As in multiply_fp8.cuh, a step's product starts from zero at every width, and is added
// as fma(token scale, product, sum). finish_mxfp4.cuh then applies the bases, and adds the strays:
// groups whose scale lies too far from their base, which count as zeros here.
#pragma once

#include "cuda/kernels/formats/four_bit_as_fp8.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "cuda/kernels/tiles/scales.cuh"

namespace moefuse::cuda {

// A thread's share of one step of a half: a group of its upper row, and one of its lower.
struct HalfGroups {
  Codes codes[2];
  uint32_t scales[2];
};

// The same, as wgmma's register operands.
struct HalfWeights {
  template <int kTokens>
  MOEFUSE_INLINE void start(Fragment<kTokens>& product, SharedOperand tokens) const {
    begin_products();
#pragma unroll
    for (int i = 0; i < kProductsInRow; ++i)
      wgmma_e5m2_a(product, operands[i], tokens.descriptor(i), i > 0);
    commit_products();
  }

  RegisterOperand operands[kProductsInRow];
};

// Reads and decodes the groups of a thread's four rows.
template <typename F>
class RowLevels {
 public:
  MOEFUSE_INLINE RowLevels(const LayerParams& params, const Tile& tile, const StageReader& stage,
                           int steps_per_stage)
      : steps_per_stage_(steps_per_stage),
        first_codes_(opaque(PackedRows<F>::codes(fragment_row(0)) +
                            lane_in_quad() * uint32_t{sizeof(Codes)})),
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
      groups.codes[lower] = *reinterpret_cast<const Codes*>(
          first + PackedRows<F>::codes(half * kHalfRows + 8 * lower));
    }
    return groups;
  }

  MOEFUSE_INLINE HalfWeights decode(const HalfGroups& groups, int half) {
    HalfWeights weights;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const E5m2Decoder decoder(add_byte(groups.scales[lower], lowest_, 2 * half + lower, -1));
      // A group of zeros is no stray, since padding often has scales of 0.
      lost_bits_ |= decoder.lost_bits(groups.codes[lower]);
#pragma unroll
      for (int i = 0; i < kProductsInRow; ++i) {
        const uint2 bytes = decoder(groups.codes[lower].words[i]);
        weights.operands[i].words[lower] = bytes.x;
        weights.operands[i].words[2 + lower] = bytes.y;
      }
    }
#pragma unroll
    for (RegisterOperand& operand : weights.operands) operand.pin();
    return weights;
  }

  MOEFUSE_INLINE bool has_strays() const { return (lost_bits_ & kMagnitudeBits) != 0; }
  // The scale that stands at level 0.
  MOEFUSE_INLINE uint32_t lowest(int row) const { return lowest_ >> 8 * row & 0xFFU; }

 private:
  // A row's later groups may be 2^10 times as large as its first ones, or 2^16 times as small.
  static constexpr int kLevelOfLargest = 16;

  int steps_per_stage_;
  uint32_t first_codes_;
  StagedScales<F> scales_;
  // A byte for each row.
  uint32_t lowest_ = 0;
  uint32_t lost_bits_ = 0;
};

// One half's product with `kTokens` of a tile's tokens, and the scales that a thread needs for it.
template <int kTokens>
class PartProduct {
 public:
  MOEFUSE_INLINE void start(const HalfWeights& weights, const Stage& stage, int first_row) {
    weights.start(product_, {stage.tokens, first_row});
  }

  MOEFUSE_INLINE void load_scales(const StageReader& stage, int step_in_stage, int part,
                                  int first_octet = 0) {
#pragma unroll
    for (int i = 2 * first_octet; i < kTokens / 4; ++i) {
      scales_[i / 2][i % 2] =
          stage.token_scale(part * kTokens + fragment_column(i / 2, i % 2), step_in_stage);
    }
  }

  template <int kColumns>
  MOEFUSE_INLINE void add_to(Fragment<kColumns>& sums, int part) {
    wait_for_products();
    product_.pin();
    product_.for_each([&](float value, int lower, int octet, int odd) {
      float& sum = sums.at(lower, part * kTokens / 8 + octet, odd);
      sum = fmaf(scales_[octet][odd], value, sum);
    });
    sums.pin();
  }

 private:
  Fragment<kTokens> product_;
  float scales_[kTokens / 8][2];
};

// Each half is decoded while the other is multiplied. A branch parts each decoding from the start
// of the product before it, or ptxas would mingle the two and finish starting it last.
template <typename F, int kTokens>
MOEFUSE_INLINE void multiply_mxfp4(WeightRowSums<kTokens>& sums, RowLevels<F>& levels,
                                   StageReader& reader, int steps) {
  // A full tile has registers for the product of half its tokens.
  constexpr int kParts = kTokens == kTileTokens ? 2 : 1;
  constexpr int kPartTokens = kTokens / kParts;
  const int per_stage = levels.steps_per_stage();
  levels.prepare();
  HalfWeights first = levels.decode(levels.read(reader.current(), 0, 0), 0);
  fence_async_proxy();  // The gathered tokens were ordinary writes, and wgmma reads them next.
#pragma unroll 1
  for (int next = 0; steps > 0; --steps) {
    const StageReader stage = reader;
    const int step = next;
    next = sums.kIsNarrow && step + 1 < per_stage && steps > 1 ? step + 1 : 0;
    const bool ends_stage = next == 0;
    if (ends_stage) reader.advance(per_stage);
    const auto first_row = [&](int part) { return (step + part) * kPartTokens; };
    PartProduct<kPartTokens> product;

    HalfGroups groups = levels.read(stage.current(), step, 1);
    product.start(first, stage.current(), first_row(0));
    if (ends_stage && steps > 1) reader.wait_without_wgmma();
    const HalfWeights second = levels.decode(groups, 1);
    product.load_scales(stage, step, 0);
    product.add_to(sums.halves[0], 0);
    if (ends_stage) levels.prepare();

    if constexpr (kParts == 2) {
      product.start(second, stage.current(), first_row(0));
      fence_async_proxy();  // For the next stage's tokens.
      product.add_to(sums.halves[1], 0);

      product.start(first, stage.current(), first_row(1));
      product.load_scales(stage, step, 1);
      product.add_to(sums.halves[0], 1);
    }

    // After the last step, what is read goes unused.
    groups = levels.read(steps > 1 ? reader.current() : stage.current(), next, 0);
    product.start(second, stage.current(), first_row(kParts - 1));
    if (steps > 1) first = levels.decode(groups, 0);
    if constexpr (kParts == 2) {
      // The codes needed these scales' registers.
      product.load_scales(stage, step, 1, kPartTokens / 16);
    } else if (ends_stage) {
      fence_async_proxy();  // For the next stage's tokens.
    }
    product.add_to(sums.halves[1], kParts - 1);
    if (ends_stage) stage.release();
  }
}

}  // namespace moefuse::cuda
