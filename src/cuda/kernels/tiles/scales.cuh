// How the scales of packed weights reach the math warps: in the stages, or straight from memory.
//
// Both readers are made for a tile and for a thread's `kRows` rows. `prepare` is called once for
// each stage, and `get` then gives a row's scale for the thread's share of one of its steps.
#pragma once

#include "cuda/kernels/formats/numbers.cuh"
#include "cuda/kernels/tiles/stages.cuh"

namespace moefuse::cuda {

struct ScaleBits {
  uint32_t scale;
  uint32_t zero_point;
};

// Row i is the upper or lower one of half i / 2. In a split tile it is the only one of half i.
template <bool kSplit>
class ThreadRows {
 public:
  static constexpr int kCount = kSplit ? kHalves : 2 * kHalves;

  // Without registers to spare, the rows are worked out at each use.
  MOEFUSE_INLINE ThreadRows(const Tile& tile, bool is_kept)
      : first_(fragment_row(kSplit ? tile.split_side() : 0)),
        part_(lane_in_quad()),
        is_kept_(is_kept) {}

  static constexpr int half(int i) { return kSplit ? i : i / 2; }
  static constexpr int below_first(int i) { return kSplit ? 0 : i % 2 * 8; }
  MOEFUSE_INLINE int row(int i) const {
    return is_kept_ ? first_ + below_first(i) : fragment_row(i % 2);
  }
  // Which quarter of a step it has of each.
  MOEFUSE_INLINE int part() const { return is_kept_ ? part_ : lane_in_quad(); }

 private:
  int first_;
  int part_;
  bool is_kept_;
};

// Whether a tile's scales come with its stages, where a row's share must fit one vector. Beside
// BF16 tokens, a wide tile has no room for them, and a split tile or scales of one byte gain
// nothing.
template <typename F>
constexpr bool stages_scales(int tokens, bool is_split) {
  constexpr ProjectionConfig kDown = F::kKind.down;
  if (F::kRows == RowForm::kFp8ForNibbles) return true;
  return kIsHopper && kDown.scales_each_row && kDown == F::kKind.gate_up &&
         !F::kKind.has_zero_points && kDown.scale != DType::kF32 && kDown.scale != DType::kF8E8M0 &&
         tokens <= kMaxSwappedTokens && !is_split;
}

// The weight warp's side. A lane has every 32nd row. An aligned vector that holds a scale lies in
// that scale's page, so reading all of it is safe.
template <typename F>
class ScaleCopier {
 public:
  MOEFUSE_INLINE ScaleCopier(const LayerParams& params, const Tile& tile, int half, int lane)
      : first_(reinterpret_cast<uint64_t>(F::scales(params, tile, half, lane))),
        stride_(F::matrix(params, tile, half).scale_row_stride * kBytes * kWarpSize),
        rows_(tile.weight_rows() - F::first_row(tile, half) - lane),
        shift_(F::matrix(params, tile, 0).scale_column_shift),
        depth_(tile.depth()),
        first_row_(half * kHalfRows),
        lane_(lane) {}

  MOEFUSE_INLINE void copy(Stage& stage, int step, int steps_per_stage) const {
    const uint32_t first = (step * F::kStepDepth >> shift_) * kBytes;
    const int last_column = min((step + steps_per_stage) * F::kStepDepth, depth_) - 1;
    // A lane's rows are all aligned alike.
    const uint32_t place = (first_ + first) % PackedRows<F>::kScaleBytes;
    const int end = place % 16 + ((last_column >> shift_) + 1) * kBytes - first;
    const uint32_t rows = shared_address(&stage) + lane_ * PackedRows<F>::kScaleBytes;
    const char* source = reinterpret_cast<const char*>((first_ + first) / 16 * 16);
#pragma unroll
    for (int row = 0; row < kHalfRows; row += kWarpSize, source += stride_) {
      const uint32_t start = rows + PackedRows<F>(steps_per_stage).scales(first_row_ + row);
      if (row < rows_) copy_vector_async<1>(start + (place & 16), source, true);
      if (row < rows_ && end > 16) copy_vector_async<1>(start + (~place & 16), source + 16, true);
    }
  }

 private:
  static constexpr int kBytes = bytes_of(F::kKind.down.scale);

  uint64_t first_;
  int64_t stride_;
  // Rows past the matrix's end keep what the stage held, and their sums are never used.
  int rows_;
  int shift_;
  int depth_;
  int first_row_;
  int lane_;
};

// The math warps' side, for tiles that are not split.
template <typename F>
class StagedScales {
 public:
  MOEFUSE_INLINE StagedScales(const LayerParams& params, const Tile& tile, ThreadRows<false> rows,
                              int steps_per_stage = 1)
      : layout_(steps_per_stage),
        first_row_(opaque(layout_.scales(rows.row(0)))),
        shift_(uniform(F::matrix(params, tile, 0).scale_column_shift)),
        depth_(uniform(tile.depth())) {
#pragma unroll
    for (int i = 0; i < rows.kCount; ++i) {
      const char* const scales = F::scales(params, tile, rows.half(i), rows.row(i));
      starts_ |= reinterpret_cast<uint64_t>(scales + bytes_before(own_column())) % kRowBytes
                 << 8 * i;
    }
    starts_ = opaque(starts_);
  }

  MOEFUSE_INLINE void prepare(int steps_per_stage) {
    column_ = next_column_;
    next_column_ += steps_per_stage * F::kStepDepth;
  }

  MOEFUSE_INLINE ScaleBits get(const Stage& stage, int step_in_stage, int i) const {
    const int column = column_ + step_in_stage * F::kStepDepth + own_column();
    return {kHasRaggedTiles && column >= depth_ ? 0 : get_unchecked(stage, step_in_stage, i)};
  }

  // Past the end of the row, it is whatever the stage held.
  MOEFUSE_INLINE uint32_t get_unchecked(const Stage& stage, int step_in_stage, int i) const {
    using Rows = ThreadRows<false>;
    const uint32_t moved = bytes_before(column_ + step_in_stage * F::kStepDepth) % kRowBytes;
    const uint32_t places = (starts_ + moved * 0x01010101U) & (kRowBytes - 1) * 0x01010101U;
    const uint32_t below =
        layout_.scales(Rows::half(i) * kHalfRows + Rows::below_first(i)) - layout_.scales(0);
    const char* const place =
        reinterpret_cast<const char*>(&stage) + below + add_byte(first_row_, places, i);
    // e4m3 scales come two at a time.
    if (kType == DType::kF8E8M0) return *reinterpret_cast<const uint8_t*>(place);
    return *reinterpret_cast<const uint16_t*>(place);
  }

 private:
  static constexpr DType kType = F::kKind.down.scale;
  static constexpr uint32_t kRowBytes = PackedRows<F>::kScaleBytes;

  static MOEFUSE_INLINE int own_column() { return lane_in_quad() * (F::kStepDepth / 4); }
  MOEFUSE_INLINE uint32_t bytes_before(uint32_t column) const {
    return (column >> shift_) * bytes_of(kType);
  }

  PackedRows<F> layout_;
  uint32_t first_row_;
  int shift_;
  int depth_;
  int column_;
  int next_column_ = 0;
  // A byte for each row: where the thread's first scale lies.
  uint32_t starts_ = 0;
};

// Loads a stage ahead, if `kLooksAhead`. `kMostSteps` is for a stage.
template <typename F, bool kSplit, int kMostSteps, bool kLooksAhead>
class LoadedScales {
 public:
  MOEFUSE_INLINE LoadedScales(const LayerParams& params, const Tile& tile, ThreadRows<kSplit> rows)
      : dtype_(F::scale_dtype(tile)),
        shift_(F::matrix(params, tile, 0).scale_column_shift),
        column_(lane_in_quad() * (F::kStepDepth / 4)),
        last_column_(tile.depth() - F::kStepDepth / 4) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      scales_[i] = F::scales(params, tile, rows.half(i), rows.row(i));
      // Or the compiler keeps it in parts, and adds them up in every step.
      asm("" : "+l"(scales_[i]));
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const MatrixWeights& matrix = F::matrix(params, tile, half);
      zero_points_[half] =
          reinterpret_cast<const char*>(matrix.zero_points) - number_of(matrix.scales);
    }
    if constexpr (kLooksAhead) load();
  }

  MOEFUSE_INLINE void prepare(int steps_per_stage) {
    if constexpr (!kLooksAhead) load();
#pragma unroll
    for (int i = 0; i < kMostSteps * kRows; ++i)
      current_[i / kRows][i % kRows] = next_[i / kRows][i % kRows];
    column_ += steps_per_stage * F::kStepDepth;
    if constexpr (kLooksAhead) load();
  }

  MOEFUSE_INLINE ScaleBits get(const Stage& /*stage*/, int step_in_stage, int i) const {
    return step_in_stage == 0 ? current_[0][i] : current_[kMostSteps - 1][i];
  }

 private:
  static constexpr int kRows = ThreadRows<kSplit>::kCount;

  // Counted from address 0.
  MOEFUSE_INLINE uint64_t number_of(const void* scale) const {
    return reinterpret_cast<uint64_t>(scale) >> (bytes_of(dtype_) / 2);
  }

  // Past the end the tokens are zero, and the last scale will do.
  MOEFUSE_INLINE void load() {
#pragma unroll
    for (int step = 0; step < kMostSteps; ++step) {
      const uint32_t block = min(column_ + step * F::kStepDepth, last_column_) >> shift_;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const char* const scale = scales_[i] + block * bytes_of(dtype_);
        next_[step][i].scale = load_global_bits(scale, dtype_);
        if constexpr (F::kKind.has_zero_points) {
          next_[step][i].zero_point = load_global_bits(
              zero_points_[ThreadRows<kSplit>::half(i)] + number_of(scale), DType::kU8);
        }
      }
    }
  }

  DType dtype_;
  int shift_;
  int column_;
  int last_column_;
  const char* scales_[kRows];
  // A scale's zero point lies this far on from its `number_of`, which takes fewer registers.
  const char* zero_points_[kHalves];
  ScaleBits current_[kMostSteps][kRows];
  ScaleBits next_[kMostSteps][kRows];
};

// For the weight warp, so that `LoadedScales` finds a tile's scales in L2. A half's are one run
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

}  // namespace moefuse::cuda
