// From a stage's weights to the tensor cores' BF16 register operands.
//
// Each class is made for a tile. `prepare` is called before each stage has arrived. Each of the
// stage's steps then calls `load`, and `decode` for each slice of its depth in turn. The sums of a
// half are multiplied by its `gain` in the end.
#pragma once

#include "cuda/kernels/formats/eight_bit.cuh"
#include "cuda/kernels/formats/four_bit.cuh"
#include "cuda/kernels/tiles/stages.cuh"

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
        halves[half] = load_operand(
            shared_address(&rows.vector(warp * 16 + lane % 16, 2 * product + lane / 16)));
      } else {
        // A half is two boxes, each with a row for every depth and the columns of four warps.
        const uint32_t depth = 16 * product + lane / 16 * 8 + lane % 8;
        halves[half] = load_transposed_operand(shared_address(
            &rows.vector(warp / 4 * kColumnBoxSide + depth, warp % 4 * 2 + lane / 8 % 2)));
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

// Quantised weights. A thread has four rows, and loads their scales a stage ahead. In a split
// tile it has one row of each half, and they make a single operand. `kMostSteps` is for a stage.
template <typename F, bool kSplit, int kMostSteps>
class PackedOperands {
 public:
  MOEFUSE_INLINE PackedOperands(const LayerParams& params, const Tile& tile)
      : params_(params),
        tile_(tile),
        dtype_(F::scale_dtype(tile)),
        shift_(F::matrix(params, tile, 0).scale_column_shift),
        column_(lane_in_quad() * kColumns),
        last_column_(tile.depth() - kColumns),
        first_row_(fragment_row(kSplit ? tile.split_side() : 0)) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      scales_[i] = F::scales(params, tile, half_of(i), row_of(i));
      // Or the compiler keeps it in parts, and adds them up in every step.
      asm("" : "+l"(scales_[i]));
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const MatrixWeights& matrix = F::matrix(params, tile, half);
      zero_points_[half] =
          reinterpret_cast<const char*>(matrix.zero_points) - number_of(matrix.scales);
      if constexpr (kIsRoomy) globals_[half] = global_scale(half);
    }
    if constexpr (kLooksAhead) load_scales();
  }

  MOEFUSE_INLINE float gain(int half) const {
    return RowDecoder::kGain * (kIsRoomy ? globals_[half] : global_scale(half));
  }

  MOEFUSE_INLINE void prepare(int steps_per_stage) {
    if constexpr (!kLooksAhead) load_scales();
#pragma unroll
    for (int i = 0; i < kMostSteps * kRows; ++i)
      current_[i / kRows][i % kRows] = next_[i / kRows][i % kRows];
    column_ += steps_per_stage * F::kStepDepth;
    if constexpr (kLooksAhead) load_scales();
  }

  MOEFUSE_INLINE void load(const Stage& stage, int step_in_stage) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const ScaleBits bits = step_in_stage == 0 ? current_[0][i] : current_[kMostSteps - 1][i];
      decoders_[i].set_scale(bits.scale, dtype_);
      if constexpr (F::kKind.has_zero_points) decoders_[i].set_zero_point(bits.zero_point);
    }
    // These rows are 64 bytes and not swizzled, so a warp reads eight of them as one run.
    const auto* rows =
        reinterpret_cast<const Codes*>(&stage.weights[step_in_stage]) + lane_in_quad();
#pragma unroll
    for (int i = 0; i < kRows; ++i) codes_[i] = rows[4 * (half_of(i) * kHalfRows + row_of(i))];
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

  // Row i is the upper or lower one of operand i / 2.
  static constexpr int kRows = kSplit ? kHalves : 2 * kHalves;
  // A thread's share of a step.
  static constexpr int kColumns = F::kStepDepth / 4;

  // Without Hopper's registers, a wide tile has none for its row and its global scales, nor for the
  // next stage's scales beside zero points.
  static constexpr bool kIsRoomy = kIsHopper || kMostSteps > 1;
  static constexpr bool kLooksAhead = kIsRoomy || !F::kKind.has_zero_points;

  struct ScaleBits {
    uint32_t scale;
    uint32_t zero_point;
  };

  static constexpr int half_of(int i) { return kSplit ? i : i / 2; }
  MOEFUSE_INLINE int row_of(int i) const {
    if constexpr (!kIsRoomy) return fragment_row(i % 2);
    return first_row_ + (kSplit ? 0 : i % 2 * 8);
  }

  MOEFUSE_INLINE float global_scale(int half) const {
    if constexpr (!F::kKind.has_global_scale()) return 1.0F;
    const MatrixWeights& matrix = F::matrix(params_, tile_, half);
    return matrix.global_scales[tile_.expert * matrix.global_scale_stride];
  }

  // Counted from address 0.
  MOEFUSE_INLINE uint64_t number_of(const void* scale) const {
    return reinterpret_cast<uint64_t>(scale) >> (bytes_of(dtype_) / 2);
  }

  // Past the end the tokens are zero, and the last scale will do.
  MOEFUSE_INLINE void load_scales() {
#pragma unroll
    for (int step = 0; step < kMostSteps; ++step) {
      const uint32_t block = min(column_ + step * F::kStepDepth, last_column_) >> shift_;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const char* const scale = scales_[i] + block * bytes_of(dtype_);
        next_[step][i].scale = load_global_bits(scale, dtype_);
        if constexpr (F::kKind.has_zero_points) {
          next_[step][i].zero_point =
              load_global_bits(zero_points_[half_of(i)] + number_of(scale), DType::kU8);
        }
      }
    }
  }

  const LayerParams& params_;
  const Tile& tile_;
  DType dtype_;
  int shift_;
  int column_;
  int last_column_;
  int first_row_;
  const char* scales_[kRows];
  // A scale's zero point lies this far on from its `number_of`, which takes fewer registers.
  const char* zero_points_[kHalves];
  float globals_[kHalves];
  ScaleBits current_[kMostSteps][kRows];
  ScaleBits next_[kMostSteps][kRows];
  RowDecoder decoders_[kRows];
  Codes codes_[kRows];
};

// For the weight warp, so that `PackedOperands` finds a tile's scales in L2. A half's are one run
// of memory, unless they are a few columns of a wider tensor. Those are left to the math warps.
template <typename F>
MOEFUSE_INLINE void prefetch_scales(const LayerParams& params, const Tile& tile) {
  const auto prefetch = [](const char* first, int bytes) {
#pragma unroll 1
    for (int byte = lane_index() * kLineBytes; byte < bytes; byte += kWarpSize * kLineBytes)
      prefetch_line(first + byte);
  };
#pragma unroll 1
  for (int half = 0; half < kHalves; ++half) {
    const int in_row = 1 + ((tile.depth() - 1) >> F::matrix(params, tile, half).scale_column_shift);
    const int64_t count = F::first_scale(params, tile, half, kHalfRows - 1) + in_row -
                          F::first_scale(params, tile, half, 0);
    if (count > kPanelRows * in_row) return;
    prefetch(F::scales(params, tile, half, 0), count * bytes_of(F::scale_dtype(tile)));
    if constexpr (F::kKind.has_zero_points) prefetch(F::zero_points(params, tile, half, 0), count);
  }
}

template <typename F, int kTokens, bool kSplit>
MOEFUSE_INLINE auto operands_for(const LayerParams& params, const Tile& tile) {
  if constexpr (F::kIsPacked) {
    return PackedOperands < F, kSplit, kTokens == kMaxNarrowTokens ? 2 : 1 > (params, tile);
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
