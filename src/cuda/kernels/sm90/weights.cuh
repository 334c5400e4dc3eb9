// The warp that fills the stages with weights. It is apart from the gather, so that a down tile's
// weights stream in while its tokens are still being computed.
#pragma once

#include "cuda/kernels/ptx/tma.cuh"
#include "cuda/kernels/tiles/operands.cuh"

namespace moefuse::cuda {

// The next tile is claimed this many stages before the last load, which hides the claim's latency.
constexpr int kClaimAhead = 3;

// The boxes of one half of a tile.
template <typename F>
class HalfLoader {
 public:
  MOEFUSE_INLINE HalfLoader(const LayerParams& params, const Tile& tile, int half)
      : map_(F::matrix(params, tile, half).map),
        is_transposed_(F::layout(tile) != WeightLayout::kRows),
        offset_(F::kHasOneHalf ? 0 : half * F::kHalfBytes),
        expert_(tile.expert),
        // Alternating gate and up rows are loaded as they lie, and parted in registers.
        first_row_(F::layout(tile) == WeightLayout::kPairedColumns
                       ? (tile.panel * kHalves + half) * kHalfRows
                       : F::first_row(tile, half)) {}

  // `load` takes a box's offset in the stage, its map and its origin.
  template <typename Load>
  MOEFUSE_INLINE void for_each_box(int step, Load load) const {
    if (!is_transposed_) return load(offset_, map_, {step * F::kStepBytes, first_row_, expert_});
#pragma unroll
    for (int row = 0; row < kHalfRows; row += kColumnBoxSide) {
      load(offset_ + row * F::kStepBytes, map_,
           {(first_row_ + row) * bytes_of(F::kWeights), step * kColumnBoxSide, expert_});
    }
  }

 private:
  const TensorMapBytes& map_;
  bool is_transposed_;
  uint32_t offset_;
  int expert_;
  int first_row_;
};

// Lanes 0 and 1 each bring one of the two weight scales in a stage of an FP8 tile.
template <typename F>
class StepScales {
 public:
  MOEFUSE_INLINE StepScales(const LayerParams& params, const Tile& tile, int half)
      : scales_(F::scales(params, tile, half, 0)),
        dtype_(F::scale_dtype(tile)),
        shift_(F::matrix(params, tile, 0).scale_column_shift),
        comes_later_(F::scales_whole_rows(tile)) {}

  MOEFUSE_INLINE void load(int step, float& destination, Barrier& full) const {
    const char* source = scales_ + (step * F::kStepDepth >> shift_) * bytes_of(dtype_);
    if (F::kIsNative && !comes_later_ && dtype_ == DType::kF32) {
      copy_async(destination, source);
      return full.arrive_after_copies();
    }
    if (F::kIsNative) destination = comes_later_ ? 1.0F : load_float(source, dtype_);
    full.arrive();
  }

 private:
  const char* scales_;
  DType dtype_;
  int shift_;
  bool comes_later_;
};

// Where a row of 4-bit weights ends inside a line, the next row's first steps fetch that line, and
// it must stay in L2 until the last step. Short rows get there soon enough, and wide tiles do not
// wait for the memory.
template <typename F>
MOEFUSE_INLINE CachePolicy policy_for(const Tile& tile, int step, CachePolicy usual) {
  constexpr int kLineSteps = kLineBytes / F::kStepBytes;
  constexpr int kShortRowSteps = 8;
  if (!is_for_nibbles(F::kRows) || tile.depth() % (kLineSteps * F::kStepDepth) == 0 ||
      tile.depth() <= kShortRowSteps * F::kStepDepth || tile.tokens > kMaxSwappedTokens) {
    return usual;
  }
  if (step < kLineSteps) return CachePolicy::lasting();
  return step + 1 < F::steps(tile) ? usual : CachePolicy::streaming();
}

template <typename F>
MOEFUSE_INLINE void load_tile(const LayerParams& params, Board& board, Ring& ring, const Tile& tile,
                              int lane, Cursor& cursor) {
  const bool shares = tile.shares_weights;
  const bool loads_one = shares || F::kHasOneHalf;
  const HalfLoader<F> first(params, tile, loads_one ? rank_in_cluster() : 0);
  const HalfLoader<F> second(params, tile, 1);
  const StepScales<F> scales(params, tile, F::kHasOneHalf ? rank_in_cluster() : lane % kHalves);
  const bool copies_scales = stages_scales<F>(tile.tokens, tile.is_split);
  const ScaleCopier<F> copiers[kHalves] = {{params, tile, 0, lane}, {params, tile, 1, lane}};
  const CachePolicy usual = tile.streams_weights ? CachePolicy::streaming() : CachePolicy::normal();
  const int steps = F::steps(tile);
  const int per_stage = F::steps_per_stage(tile);
  const int claiming_step = claiming_step_of<F>(tile, kClaimAhead);

#pragma unroll 1
  for (int step = 0; step < steps; step += per_stage, cursor.advance()) {
    ring.wait_until_empty(cursor);
    Barrier& full = ring.full[cursor.stage()];
    if (is_elected_lane()) {
      const int count = steps_in_stage<F>(steps - step, per_stage);
      full.arrive_expecting(count * (F::kHasOneHalf ? 1 : kHalves) * F::kHalfBytes);
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const uint32_t halves = shared_address(&ring.stages[cursor.stage()].weights[i]);
        const CachePolicy policy = policy_for<F>(tile, step + i, usual);
        const auto load = [&](uint32_t offset, const TensorMapBytes& map, BoxOrigin origin) {
          if (shares) return load_box_for_pair(halves + offset, map, origin, full, policy);
          load_box(halves + offset, map, origin, full, policy);
        };
        first.for_each_box(step + i, load);
        if (!loads_one) second.for_each_box(step + i, load);
      }
      if (step == claiming_step) board.tile_wanted.arrive_in_block(0);
    }
    if (copies_scales) {
#pragma unroll
      for (const ScaleCopier<F>& half : copiers)
        half.copy(ring.stages[cursor.stage()], step, per_stage);
      full.await_copies();
    } else if (F::kIsPacked && step == 0) {
      prefetch_scales<F>(params, tile);
    }
    __syncwarp();  // No lane reads the tile after the arrivals that let it be reused.
    const int scaled_step = F::kHasOneHalf ? min(step + lane, steps - 1) : step;
    if (lane < kHalves) scales.load(scaled_step, ring.weight_scales[cursor.stage()][lane], full);
  }
}

// Steps of a routed gate/up tile, into L2. For one thread.
MOEFUSE_INLINE void prefetch_steps(const LayerParams& params, int expert, int first, int count) {
  if (!has_weights(expert)) return;
  Tile guess;
  guess.phase = Phase::kGateUp;
  guess.in_shared_bank = false;
  guess.may_double_stages = false;
  guess.expert = expert;
  guess.panel = blockIdx.x % kRoutedGateUpPanels;
#pragma unroll 1
  for (int i = 0; i < count * kHalves; ++i) {
    HalfLoader<BankFormat<kRoutedBank>>(params, guess, i % kHalves)
        .for_each_box(first + i / kHalves, [](uint32_t, const TensorMapBytes& map, BoxOrigin box) {
          prefetch_box(map, box);
        });
  }
}

// Keeps the memory busy while many tokens are being routed. The guess is that every expert has one
// token tile, so that the queue starts with the first experts' gate/up panels.
MOEFUSE_INLINE void prefetch_first_experts(const LayerParams& params) {
  if (params.warm_steps == 0 || threadIdx.x != kWeightWarp * kWarpSize) return;
  prefetch_steps(params, blockIdx.x / kRoutedGateUpPanels, 0, params.warm_steps);
}

// With few tokens, starts the memory while the scheduler works out the first tile. Any block may
// fetch any slot's weights, and those that are left over take later steps.
MOEFUSE_INLINE void prefetch_chosen_experts(const LayerParams& params, Board& board) {
  const int slots = params.tokens * kTopK;
  const int index = blockIdx.x / kRoutedGateUpPanels;
  if (slots > 0) prefetch_steps(params, board.ids[index % slots], index / slots, 1);
}

MOEFUSE_INLINE void load_weights(const LayerParams& params, Board& board, Ring& ring) {
  if (is_self_routed(params) && is_elected_lane()) prefetch_chosen_experts(params, board);
  const int lane = opaque(lane_index());
  Cursor cursor;
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = board.wait_for_tile(number);
    if (tile.phase == Phase::kEnd) break;
    if (kHasPeers && tile.phase == Phase::kFetch) {
      // A tile that was claimed now would hold up other blocks for as long as the fetching lasts.
      // Fetch tiles are a block's first, so the phase of `fetch_seen` is the tile's number.
      board.fetch_seen.wait(number);
      board.tile_stored[number % kTilesInFlight].wait(number / kTilesInFlight);
      if (is_elected_lane()) board.tile_wanted.arrive_in_block(0);
      continue;
    }
    with_format(tile,
                [&]<typename F>(F) { load_tile<F>(params, board, ring, tile, lane, cursor); });
  }
  // Keeps the block alive until its partner has made its last arrival here.
  for (int i = 0; i < kStages; ++i, cursor.advance()) ring.wait_until_empty(cursor);
}

}  // namespace moefuse::cuda
