// From stored weights to wgmma's BF16 register operand. A new format is one more operands.
//
// A decoder is made for a tile. `prepare` is called before each stage has arrived. Each of the
// stage's steps then calls `load`, and `decode` for each 32 of its depth. The sums of a tile are
// multiplied by `kGain` in the end.
#pragma once

#include "cuda/kernels/epilogue/sums.cuh"

namespace moefuse::cuda {

constexpr int kSliceDepth = 32;
constexpr int kSliceProducts = 2;

struct Slice {
  RegisterOperand halves[kHalves][kSliceProducts];
};

// F16 and BF16, in any layout.
template <typename F>
class PlainOperands {
 public:
  MOEFUSE_INLINE explicit PlainOperands(const Tile& tile) : layout_(F::layout(tile)) {}

  static constexpr float kGain = 1.0F;

  MOEFUSE_INLINE void prepare(int /*steps_per_stage*/) {}
  MOEFUSE_INLINE void load(const Stage& /*stage*/, int /*step_in_stage*/) {}

  MOEFUSE_INLINE Slice decode(const Stage& stage, int index) const {
    Slice slice;
#pragma unroll
    for (int i = 0; i < kSliceProducts; ++i) {
      RegisterOperand halves[kHalves];
      load_product(stage, index * kSliceProducts + i, halves);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) slice.halves[half][i] = as_bf16(halves[half]);
    }
    return slice;
  }

 private:
  MOEFUSE_INLINE void load_product(const Stage& stage, int product,
                                   RegisterOperand (&halves)[2]) const {
    if (layout_ == WeightLayout::kPairedColumns) return load_paired(stage, product, halves);
    const uint32_t warp = threadIdx.x / kWarpSize;
    const uint32_t lane = lane_index();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const SwizzledRows<kHalfRows>& tile = stage.tiles[half];
      if (layout_ == WeightLayout::kRows) {
        halves[half] = load_operand(
            shared_address(&tile.vector(warp * 16 + lane % 16, 2 * product + lane / 16)));
      } else {
        // A half is two boxes, each with a row for every depth and the columns of four warps.
        const uint32_t depth = 16 * product + lane / 16 * 8 + lane % 8;
        halves[half] = load_transposed_operand(shared_address(
            &tile.vector(warp / 4 * kColumnBoxSide + depth, warp % 4 * 2 + lane / 8 % 2)));
      }
    }
  }

  // Each word holds a gate and an up weight, so a box has the columns of two warps.
  static MOEFUSE_INLINE void load_paired(const Stage& stage, int product,
                                         RegisterOperand (&halves)[2]) {
    const uint32_t warp = threadIdx.x / kWarpSize;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const uint32_t column = warp % 2 * 16 + 8 * (word % 2) + quad_index();
      const auto both = [&](int odd) {
        const uint32_t depth = 16 * product + fragment_column(word / 2, odd);
        const uint4& vector =
            stage.tiles[warp / 4].vector(warp / 2 % 2 * kColumnBoxSide + depth, column / 4);
        return reinterpret_cast<const uint32_t*>(&vector)[column % 4];
      };
      halves[0].words[word] = __byte_perm(both(0), both(1), 0x5410);
      halves[1].words[word] = __byte_perm(both(0), both(1), 0x7632);
    }
  }

  // F16 weights give up three bits, so that the activations keep BF16's range.
  static MOEFUSE_INLINE RegisterOperand as_bf16(RegisterOperand operand) {
    if constexpr (F::kWeights == Element::kF16) {
#pragma unroll
      for (uint32_t& word : operand.words) {
        const float2 pair = widen_pair(word, Element::kF16);
        word = narrow_pair(pair.x, pair.y, Element::kBF16);
      }
    }
    return operand;
  }

  WeightLayout layout_;
};

// One row's 16 bytes of a step, which share a scale. `pair(i)` is its pair number i as BF16, in the
// order that rows.cuh gives to the tokens, and is rounded once.
template <typename F>
class Codes {
 public:
  // An e2m1 code is read as its value times 2^-126. The scale can make up for only a part of that
  // without overflowing, and the sums get the rest.
  static constexpr float kGain = F::kWeights == Element::kE2M1 ? 0x1p32F : 1.0F;

  MOEFUSE_INLINE void set_scale(uint32_t bits, Element element) {
    constexpr uint32_t kShift = F::kWeights == Element::kE2M1 ? 94 : 0;
    if (kShift > 0 && element == Element::kE8M0) {
      // From 2^34 on, and for NaN, it is infinity.
      high_ = min(bits, 255 - kShift) * 0x00800080U + kShift * 0x00800080U;
      low_ = 0;
      return;
    }
    scale_ = value_of(bits, element) * __uint_as_float((127 + kShift) << 23);
    high_ = twice(scale_);
    low_ = twice(scale_ - widen_pair(high_, Element::kBF16).x);
  }

  MOEFUSE_INLINE void set_vector(uint4 vector) {
    vector_ = {{vector.x, vector.y, vector.z, vector.w}};
  }

  MOEFUSE_INLINE uint32_t pair(int i) const {
    if constexpr (F::kWeights == Element::kE4M3) {
      const float2 values = widen_fp8_pair(vector_.words[i / 2], i % 2);
      return narrow_pair(values.x * scale_, values.y * scale_, Element::kBF16);
    }
    const uint32_t word = vector_.words[i / 4];
    const uint32_t values =
        F::kWeights == Element::kE2M1 ? e2m1_pair(word, i % 4) : int4_pair(word, i % 4);
    if constexpr (!kHasLongScale) return multiply_pairs(values, high_);
    return multiply_add_pairs(values, high_, multiply_pairs(values, low_));
  }

 private:
  static constexpr bool is_long(Element scale) {
    return scale == Element::kF32 || scale == Element::kF16;
  }
  // A scale with more bits than BF16 is applied as the sum of two.
  static constexpr bool kHasLongScale =
      is_long(F::kKind.gate_up.scale) || is_long(F::kKind.down.scale);

  static MOEFUSE_INLINE uint32_t twice(float value) {
    return narrow_pair(value, value, Element::kBF16);
  }

  // Nibbles i and i + 4. The product copies each to BF16's sign bit and to the foot of its
  // exponent.
  static MOEFUSE_INLINE uint32_t e2m1_pair(uint32_t word, int i) {
    const uint32_t nibbles = word >> 8 * (i / 2) & 0x000F000FU << 4 * (i % 2);
    return nibbles * (0x1040U >> 4 * (i % 2)) & 0x81C081C0U;
  }

  // As the last bits of 128, a nibble reads as 128 more than itself.
  static MOEFUSE_INLINE uint32_t int4_pair(uint32_t word, int i) {
    constexpr uint32_t k128 = 0x43004300U;
    constexpr uint32_t kOne = 0x3F803F80U;
    constexpr uint32_t kMinus136 = 0xC308C308U;
    return multiply_add_pairs((word >> 4 * i & 0x000F000FU) | k128, kOne, kMinus136);
  }

  Packed<Element::kI32, 4> vector_;
  float scale_;
  uint32_t high_;
  uint32_t low_;
};

// FP8 and 4-bit weights. A thread has four rows, and loads their scales a stage ahead. In a split
// tile it has one row of each half, and they make a single operand. `kMostSteps` is for a stage.
template <typename F, bool kSplit, int kMostSteps>
class PackedOperands {
 public:
  static constexpr float kGain = Codes<F>::kGain;

  MOEFUSE_INLINE PackedOperands(const LayerParams& params, const Tile& tile)
      : element_(F::scale_element(tile)),
        shift_(F::matrix(params, tile, 0).scale_column_shift),
        column_(lane_in_quad() * (F::kStepDepth / 4)),
        last_column_(tile.depth() - 1),
        first_row_(fragment_row(kSplit ? rank_in_cluster() : 0)) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      scales_[i] = F::scales(params, tile, half_of(i), row_of(i));
      // Or the compiler keeps it in parts, and adds them up in every step.
      asm("" : "+l"(scales_[i]));
    }
    load_scales();
  }

  MOEFUSE_INLINE void prepare(int steps_per_stage) {
#pragma unroll
    for (int i = 0; i < kMostSteps * kRows; ++i) {
      stage_scales_[i / kRows][i % kRows] = next_scales_[i / kRows][i % kRows];
    }
    column_ += steps_per_stage * F::kStepDepth;
    load_scales();
  }

  MOEFUSE_INLINE void load(const Stage& stage, int step_in_stage) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      codes_[i].set_scale(
          step_in_stage == 0 ? stage_scales_[0][i] : stage_scales_[kMostSteps - 1][i], element_);
    }
    // These rows are 64 bytes and not swizzled, so a warp reads eight of them as one run.
    const auto* vectors =
        reinterpret_cast<const uint4*>(&stage.tiles[step_in_stage]) + lane_in_quad();
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      codes_[i].set_vector(vectors[4 * (half_of(i) * kHalfRows + row_of(i))]);
  }

  MOEFUSE_INLINE Slice decode(const Stage& /*stage*/, int index) const {
    Slice slice;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        slice.halves[i / 2][pair / 2].words[2 * (pair % 2) + i % 2] =
            codes_[i].pair(4 * index + pair);
      }
    }
    return slice;
  }

 private:
  // Row i is the upper or lower one of operand i / 2.
  static constexpr int kRows = kSplit ? kHalves : 2 * kHalves;

  static constexpr int half_of(int i) { return kSplit ? i : i / 2; }
  MOEFUSE_INLINE int row_of(int i) const { return first_row_ + (kSplit ? 0 : i % 2 * 8); }

  // Past the end the tokens are zero, and the last scale will do.
  MOEFUSE_INLINE void load_scales() {
#pragma unroll
    for (int step = 0; step < kMostSteps; ++step) {
      const int column = min(column_ + step * F::kStepDepth, last_column_);
      const uint32_t offset = (column >> shift_) * bytes_of(element_);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        next_scales_[step][i] = load_global_bits(scales_[i] + offset, element_);
      }
    }
  }

  Element element_;
  int shift_;
  int column_;
  int last_column_;
  int first_row_;
  const char* scales_[kRows];
  uint32_t stage_scales_[kMostSteps][kRows];
  uint32_t next_scales_[kMostSteps][kRows];
  Codes<F> codes_[kRows];
};

}  // namespace moefuse::cuda
