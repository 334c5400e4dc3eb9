// The warp that fills the stages with weights, 16 bytes to a lane. It leaves them as Hopper's
// tensor memory accelerator does, so both kernels share what follows.
#pragma once

#include "cuda/kernels/tiles/operands.cuh"

namespace moefuse::cuda {

// The next tile is claimed this many stages before the last load, which hides the claim's latency.
constexpr int kClaimAhead = 2;

// One half of a tile. What lies outside the matrix is zeros.
template <typename F>
class HalfCopier {
 public:
  MOEFUSE_INLINE HalfCopier(const LayerParams& params, const Tile& tile, int half)
      : half_(half),
        depth_(tile.depth()),
        rows_(tile.weight_rows()),
        first_row_(F::first_row(tile, half)),
        row_stride_(F::matrix(params, tile, half).bytes.row_stride) {
    const StridedBytes& bytes = F::matrix(params, tile, half).bytes;
    matrix_ = bytes.data + tile.expert * bytes.expert_stride;
    // Alternating gate and up rows are loaded as they lie, and parted in registers.
    if (F::layout(tile) == WeightLayout::kPairedColumns) {
      first_row_ = (tile.panel * kHalves + half) * kHalfRows;
      rows_ *= 2;
    }
  }

  // `kSteps` steps of every row. With `kSplit`, of every other eight in 64 rows from `first` on.
  template <int kSteps, bool kSplit = false>
  MOEFUSE_INLINE void copy_rows(Stage& stage, int step, int first = 0) const {
    constexpr int kStepVectors = F::kStepBytes / sizeof(uint4);
    constexpr int kLanesInRow = kSteps * kStepVectors;
    constexpr int kRowsAtOnce = kWarpSize / kLanesInRow;
    const int vector = lane_index() % kLanesInRow;
    const int byte = step * F::kStepBytes + vector * sizeof(uint4);
    first += lane_index() / kLanesInRow;
    const int rows = byte < depth_ * F::kStepBytes / F::kStepDepth ? rows_ - first_row_ - first : 0;
    const char* source = matrix_ + (first_row_ + first) * row_stride_ + byte;
    const auto place = [&](int row) {
      if constexpr (!F::kIsPacked) return shared_address(&stage.weights[half_].vector(row, vector));
      const int part = vector / kStepVectors;
      return shared_address(stage.weights[part].vectors[0] + vector % kStepVectors +
                            (half_ * kHalfRows + row) * kStepVectors);
    };
    // The swizzle repeats after eight rows, so every other place is one of these plus a constant.
    const uint32_t places[2] = {place(first), place(first + 4)};
#pragma unroll
    for (int eight = 0; eight < (kSplit ? kHalfRows / 2 : kHalfRows);
         eight += kSplit ? kWarpRows : 8) {
#pragma unroll
      for (int row = 0; row < 8; row += kRowsAtOnce) {
        copy(places[row / 4] + eight * F::kStepBytes, source, eight + row < rows);
        source += (kSplit && row + kRowsAtOnce == 8 ? 8 + kRowsAtOnce : kRowsAtOnce) * row_stride_;
        // Or the compiler multiplies anew for each row, and this warp sets the kernel's pace.
        asm volatile("" : "+l"(source));
      }
    }
  }

  // Transposed 16-bit weights: two boxes, each with a row for every depth of the step.
  MOEFUSE_INLINE void copy_columns(Stage& stage, int step) const {
    constexpr int kVectorValues = sizeof(uint4) / sizeof(uint16_t);
    const int vector = lane_index() % 8;
#pragma unroll 8
    for (int row = lane_index() / 8; row < kHalfRows; row += kWarpSize / 8) {
      const int column =
          first_row_ + row / kColumnBoxSide * kColumnBoxSide + vector * kVectorValues;
      const int depth = step * kColumnBoxSide + row % kColumnBoxSide;
      const bool present = column < rows_ && depth < depth_;
      copy(shared_address(&stage.weights[half_].vector(row, vector)),
           matrix_ + (present ? depth * row_stride_ + column * sizeof(uint16_t) : 0), present);
    }
  }

 private:
  // Short rows of 4-bit weights seldom end on a line, and the excess would be read twice.
  static MOEFUSE_INLINE void copy(uint32_t place, const char* source, bool present) {
    copy_vector_async<F::kRows == RowForm::kBf16ForNibbles ? 1 : 2>(place, source, present);
  }

  int half_;
  int depth_;
  int rows_;
  int first_row_;
  int64_t row_stride_;
  const char* matrix_;
};

template <typename F>
MOEFUSE_INLINE void load_tile(const LayerParams& params, Board& board, Ring& ring, const Tile& tile,
                              Cursor& cursor) {
  const HalfCopier<F> halves[kHalves] = {{params, tile, 0}, {params, tile, 1}};
  const int steps = F::steps(tile);
  const int per_stage = F::steps_per_stage(tile);
  const int claiming_step = claiming_step_of<F>(tile, kClaimAhead);

#pragma unroll 1
  for (int step = 0; step < steps; step += per_stage, cursor.advance()) {
    ring.wait_until_empty(cursor);
    if (step == claiming_step && lane_index() == 0) board.tile_wanted.arrive();
    Stage& stage = ring.stages[cursor.stage()];
#pragma unroll
    for (const HalfCopier<F>& half : halves) {
      if constexpr (F::kIsPacked) {
        // A split tile has so few tokens that its stages are doubled.
        if (kExperts.may_split_rows() && tile.is_split) {
#pragma unroll 1
          for (int warp = 0; warp < kMathWarps; warp += kMathWarps / 2) {
            if (tile.has_warp(warp))
              half.template copy_rows<2, true>(stage, step,
                                               warp * kWarpRows + 8 * tile.split_side());
          }
        } else if (per_stage > 1) {
          half.template copy_rows<2>(stage, step);
        } else {
          half.template copy_rows<1>(stage, step);
        }
      } else if (F::layout(tile) == WeightLayout::kRows) {
        half.template copy_rows<1>(stage, step);
      } else {
        half.copy_columns(stage, step);
      }
    }
    if (F::kIsPacked && step == 0) prefetch_scales<F>(params, tile);
    ring.full[cursor.stage()].arrive_after_copies();
  }
}

MOEFUSE_INLINE void load_weights(const LayerParams& params, Board& board, Ring& ring) {
  Cursor cursor;
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = board.wait_for_tile(number);
    if (tile.phase == Phase::kEnd) break;
    with_format(tile, [&]<typename F>(F) { load_tile<F>(params, board, ring, tile, cursor); });
    board.finish_feeding(number);
  }
  wait_for_async_copies();
}

}  // namespace moefuse::cuda
