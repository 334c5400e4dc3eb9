// From a stage's weights to the tensor cores' BF16 register operands.
//
// Each class is made for a tile. `prepare` is called before each stage has arrived. Each of the
// stage's steps then calls `load`, and `decode` for each slice of its depth in turn. The sums of a
// half are multiplied by its `gain` in the end.
#pragma once

#include "cuda/kernels/formats/eight_bit.cuh"
#include "cuda/kernels/formats/four_bit.cuh"
#include "cuda/kernels/tiles/scales.cuh"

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

  MOEFUSE_INLINE float gain(int /*half*/) const { return 1.0F; }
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
      const SwizzledRows<kHalfRows>& rows = stage.weights[half];
      if (layout_ == WeightLayout::kRows) {
        const auto [row, second] = place_in_a(lane);
        halves[half] =
            load_operand(shared_address(&rows.vector(warp * 16 + row, 2 * product + second)));
      } else {
        // A half is two boxes, each with a row for every depth and the columns of four warps.
        const auto [row, second] = place_in_b(lane);
        halves[half] = load_transposed_operand(shared_address(
            &rows.vector(warp / 4 * kColumnBoxSide + 16 * product + row, warp % 4 * 2 + second)));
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
            stage.weights[warp / 4].vector(warp / 2 % 2 * kColumnBoxSide + depth, column / 4);
        return reinterpret_cast<const uint32_t*>(&vector)[column % 4];
      };
      halves[0].words[word] = __byte_perm(both(0), both(1), 0x5410);
      halves[1].words[word] = __byte_perm(both(0), both(1), 0x7632);
    }
  }

  // F16 weights give up three bits, so that the activations keep BF16's range.
  static MOEFUSE_INLINE RegisterOperand as_bf16(RegisterOperand operand) {
    if constexpr (F::kWeights == DType::kF16) {
#pragma unroll
      for (uint32_t& word : operand.words) {
        const float2 pair = widen_pair(word, DType::kF16);
        word = narrow_pair(pair.x, pair.y, DType::kBF16);
      }
    }
    return operand;
  }

  WeightLayout layout_;
};

// Quantised weights. A thread has four rows. In a split tile it has one row of each half, and they
// make a single operand.
template <typename F, int kTokens, bool kSplit>
class PackedOperands {
 public:
  MOEFUSE_INLINE PackedOperands(const LayerParams& params, const Tile& tile)
      : params_(params),
        tile_(tile),
        dtype_(F::scale_dtype(tile)),
        rows_(tile, kIsRoomy),
        scales_(params, tile, rows_) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if constexpr (kIsRoomy) globals_[half] = global_scale(half);
    }
  }

  MOEFUSE_INLINE float gain(int half) const {
    return RowDecoder::kGain * (kIsRoomy ? globals_[half] : global_scale(half));
  }

  MOEFUSE_INLINE void prepare(int steps_per_stage) { scales_.prepare(steps_per_stage); }

  MOEFUSE_INLINE void load(const Stage& stage, int step_in_stage) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const ScaleBits bits = scales_.get(stage, step_in_stage, i);
      decoders_[i].set_scale(bits.scale, dtype_);
      if constexpr (F::kKind.has_zero_points) decoders_[i].set_zero_point(bits.zero_point);
    }
    const auto* rows = reinterpret_cast<const Codes*>(&stage.weights[step_in_stage]) + rows_.part();
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      codes_[i] = rows[4 * (rows_.half(i) * kHalfRows + rows_.row(i))];
  }

  // The codes move down as they are used, so `index` need not be a constant.
  MOEFUSE_INLINE Slice decode(const Stage& /*stage*/, uint32_t index) {
    constexpr int kSliceWords = 4 * kSliceDepth / F::kStepDepth;
    Slice slice;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        slice.halves[i / 2][pair / 2].words[2 * (pair % 2) + i % 2] =
            decoders_[i].pair(codes_[i], 4 * index + pair);
      }
#pragma unroll
      for (int word = kSliceWords; word < 4; ++word)
        codes_[i].words[word - kSliceWords] = codes_[i].words[word];
    }
    return slice;
  }

 private:
  static constexpr bool is_long(DType scale) {
    return scale == DType::kF32 || scale == DType::kF16;
  }
  static constexpr ScaleKind kScale =
      F::kKind.has_global_scale()                                       ? ScaleKind::kTwoFp8
      : is_long(F::kKind.gate_up.scale) || is_long(F::kKind.down.scale) ? ScaleKind::kLong
                                                                        : ScaleKind::kShort;
  using RowDecoder = Decoder<F::kWeights, kScale>;

  static constexpr int kRows = ThreadRows<kSplit>::kCount;
  static constexpr int kMostSteps = kTokens == kMaxNarrowTokens ? 2 : 1;
  // Without Hopper's registers, a wide tile has none for its row and its global scales, nor for the
  // next stage's scales beside zero points.
  static constexpr bool kIsRoomy = kIsHopper || kMostSteps > 1;
  static constexpr bool kLooksAhead = kIsRoomy || !F::kKind.has_zero_points;

  using Scales = Choose<stages_scales<F>(kTokens, kSplit), StagedScales<F>,
                        LoadedScales<F, kSplit, kMostSteps, kLooksAhead>>;

  MOEFUSE_INLINE float global_scale(int half) const {
    if constexpr (!F::kKind.has_global_scale()) return 1.0F;
    const MatrixWeights& matrix = F::matrix(params_, tile_, half);
    return matrix.global_scales[tile_.expert * matrix.extra_expert_stride];
  }

  const LayerParams& params_;
  const Tile& tile_;
  DType dtype_;
  ThreadRows<kSplit> rows_;
  Scales scales_;
  float globals_[kHalves];
  RowDecoder decoders_[kRows];
  Codes codes_[kRows];
};

template <typename F, int kTokens, bool kSplit>
MOEFUSE_INLINE auto operands_for(const LayerParams& params, const Tile& tile) {
  if constexpr (F::kIsPacked) {
    return PackedOperands<F, kTokens, kSplit>(params, tile);
  } else {
    return PlainOperands<F>(tile);
  }
}

template <typename Sums, typename Operands>
MOEFUSE_INLINE void apply_gains(Sums& sums, const Operands& operands) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    sums.halves[half].for_each([&](float& sum, int, int, int) { sum *= operands.gain(half); });
  }
}

}  // namespace moefuse::cuda
