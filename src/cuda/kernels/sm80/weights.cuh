// The warp that fills the stages with weights, 16 bytes to a lane. It leaves them as Hopper's
// tensor memory accelerator does, so both kernels share what follows.
#pragma once

#include "cuda/kernels/tiles/operands.cuh"

namespace moefuse::cuda {

// The next tile is claimed this many stages before the last load, which hides the claim's latency.
constexpr int kClaimAhead = 2;

// One half of a tile. What lies past the matrix's depth is zeros. Rows past its end repeat the
// last, and reach no result.
template <typename F>
class HalfCopier {
 public:
  MOEFUSE_INLINE HalfCopier(const LayerParams& params, const Tile& tile, int half)
      : half_(half),
        depth_(tile.depth()),
        rows_(tile.weight_rows()),
        first_row_(F::first_row(tile, half)),
        row_stride_(F::matrix(params, tile, half).bytes.row_stride),
        policy_(F::streams(tile) ? CachePolicy::streaming() : CachePolicy::normal()) {
    const StridedBytes& bytes = F::matrix(params, tile, half).bytes;
    matrix_ = bytes.data + tile.expert * bytes.expert_stride;
    // Alternating gate and up rows are loaded as they lie, and parted in registers.
    if (F::layout(tile) == WeightLayout::kPairedColumns) {
      first_row_ = (tile.panel * kHalves + half) * kHalfRows;
      rows_ *= 2;
    }
  }

  // `kSteps` steps of every row, or with `kSplit` of every other eight from `first` on.
  template <int kSteps, bool kSplit = false>
  MOEFUSE_INLINE void copy_rows(Stage& stage, int step, int first = 0) const {
    constexpr int kStepVectors = F::kStepBytes / sizeof(uint4);
    constexpr int kLanesInRow = kSteps * kStepVectors;
    constexpr int kRowsAtOnce = kWarpSize / kLanesInRow;
    const int vector = lane_index() % kLanesInRow;
    const int byte = step * F::kStepBytes + vector * sizeof(uint4);
    const bool present = byte < depth_ * F::kStepBytes / F::kStepDepth;
    const char* const column = matrix_ + (present ? byte : 0);
    first += lane_index() / kLanesInRow;
#pragma unroll 8
    for (int i = 0; i < (kSplit ? kHalfRows / 2 : kHalfRows); i += kRowsAtOnce) {
      const int row = first + (kSplit ? i / 8 * kWarpRows + i % 8 : i);
      const uint4* const place = F::kIsPacked ? stage.weights[vector / kStepVectors].vectors[0] +
                                                    (half_ * kHalfRows + row) * kStepVectors +
                                                    vector % kStepVectors
                                              : &stage.weights[half_].vector(row, vector);
      copy(place, column + min(first_row_ + row, rows_ - 1) * row_stride_, present);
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
      copy(&stage.weights[half_].vector(row, vector),
           matrix_ + (present ? depth * row_stride_ + column * sizeof(uint16_t) : 0), present);
    }
  }

 private:
  // Short rows of 4-bit weights seldom end on a line, and the excess would be read twice.
  MOEFUSE_INLINE void copy(const uint4* place, const char* source, bool present) const {
    copy_vector_async<F::kRows == RowForm::kBf16ForNibbles ? 1 : 2>(shared_address(place), source,
                                                                    present, policy_);
  }

  int half_;
  int depth_;
  int rows_;
  int first_row_;
  int64_t row_stride_;
  CachePolicy policy_;
  const char* matrix_;
};

template <typename F>
MOEFUSE_INLINE void load_tile(const LayerParams& params, Board& board, Ring& ring, const Tile& tile,
                              Cursor& cursor) {
  const HalfCopier<F> halves[kHalves] = {{params, tile, 0}, {params, tile, 1}};
  const int steps = F::steps(tile);
  const int per_stage = F::steps_per_stage(tile);
  const int claiming_step = max((steps - 1) / per_stage - kClaimAhead, 0) * per_stage;

#pragma unroll 1
  for (int step = 0; step < steps; step += per_stage, cursor.advance()) {
    ring.wait_until_empty(cursor);
    if (step == claiming_step && lane_index() == 0) board.tile_wanted.arrive();
    Stage& stage = ring.stages[cursor.stage()];
#pragma unroll
    for (const HalfCopier<F>& half : halves) {
      if constexpr (F::kIsPacked) {
        // A split tile has so few tokens that its stages are doubled.
        if (splits_tiles(params)) {
          half.template copy_rows<2, true>(stage, step, 8 * tile.split_side());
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
    // After a lane's last arrival it no longer reads the tile, which may then be reused.
    ring.full[cursor.stage()].arrive_after_copies();
  }
}

MOEFUSE_INLINE void load_weights(const LayerParams& params, Board& board, Ring& ring) {
  Cursor cursor;
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = board.wait_for_tile(number);
    if (tile.phase == Phase::kEnd) break;
    with_format(tile, [&]<typename F>(F) { load_tile<F>(params, board, ring, tile, cursor); });
  }
  wait_for_async_copies();
}

}  // namespace moefuse::cuda
