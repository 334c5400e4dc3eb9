// From a stage's weights to the tensor cores' BF16 register operands.
//
// Each class is made for a tile. `prepare` is called before each stage has arrived. Each of the
// stage's steps then calls `load`, and `decode` for each slice of its depth. The sums of a tile are
// multiplied by `kGain` in the end.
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
  static constexpr bool is_long(DType scale) {
    return scale == DType::kF32 || scale == DType::kF16;
  }
  using RowDecoder =
      Decoder<F::kWeights, is_long(F::kKind.gate_up.scale) || is_long(F::kKind.down.scale)>;

 public:
  static constexpr float kGain = RowDecoder::kGain;

  MOEFUSE_INLINE PackedOperands(const LayerParams& params, const Tile& tile)
      : dtype_(F::scale_dtype(tile)),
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
      decoders_[i].set_scale(
          step_in_stage == 0 ? stage_scales_[0][i] : stage_scales_[kMostSteps - 1][i], dtype_);
    }
    // These rows are 64 bytes and not swizzled, so a warp reads eight of them as one run.
    const auto* rows =
        reinterpret_cast<const Codes*>(&stage.weights[step_in_stage]) + lane_in_quad();
#pragma unroll
    for (int i = 0; i < kRows; ++i) codes_[i] = rows[4 * (half_of(i) * kHalfRows + row_of(i))];
  }

  MOEFUSE_INLINE Slice decode(const Stage& /*stage*/, int index) const {
    Slice slice;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        slice.halves[i / 2][pair / 2].words[2 * (pair % 2) + i % 2] =
            decoders_[i].pair(codes_[i], 4 * index + pair);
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
      const uint32_t offset = (column >> shift_) * bytes_of(dtype_);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        next_scales_[step][i] = load_global_bits(scales_[i] + offset, dtype_);
      }
    }
  }

  DType dtype_;
  int shift_;
  int column_;
  int last_column_;
  int first_row_;
  const char* scales_[kRows];
  uint32_t stage_scales_[kMostSteps][kRows];
  uint32_t next_scales_[kMostSteps][kRows];
  RowDecoder decoders_[kRows];
  Codes codes_[kRows];
};

// For the weight warp, so that `PackedOperands` finds a tile's scales in L2.
template <typename F>
MOEFUSE_INLINE void prefetch_scales(const LayerParams& params, const Tile& tile) {
  const int last = ((tile.depth() - 1) >> F::matrix(params, tile, 0).scale_column_shift) *
                   bytes_of(F::scale_dtype(tile));
#pragma unroll 1
  for (int row = lane_index(); row < kPanelRows; row += kWarpSize) {
    const char* scales = F::scales(params, tile, row / kHalfRows, row % kHalfRows);
#pragma unroll 1
    for (int byte = 0; byte < last + kSectorBytes; byte += kSectorBytes) {
      prefetch_line(scales + min(byte, last));
    }
  }
}

}  // namespace moefuse::cuda
