// The layer on mma and cp.async, for every GPU from Ampere on but Hopper. Its tokens are BF16, and
// its results have the bits that Hopper's kernel gives for those. docs/kernel.md is its map.
#pragma once

#include "cuda/kernels/sm80/logits.cuh"
#include "cuda/kernels/sm80/weights.cuh"
#include "cuda/kernels/tiles/gather.cuh"
#include "cuda/kernels/tiles/multiply_mma.cuh"
#include "cuda/kernels/tiles/phases.cuh"

namespace moefuse::cuda {

struct BlockState {
  // The router GEMM borrows its stages before the first tile.
  Ring ring;
  alignas(16) Relay relay;
  Board board;
};
static_assert(sizeof(BlockState) <= kSharedBytes && !kHasPeers);

// Or what several branches read of the tile is read once, ahead of them all, and spilled.
MOEFUSE_INLINE void read_tile_anew() { asm volatile("" ::: "memory"); }

template <typename F, int kOctets, bool kSplit = false>
MOEFUSE_INLINE void compute_tile_as(const LayerParams& params, BlockState& state,
                                    StageReader& reader, const Tile& tile) {
  constexpr int kTokens = larger(8 * kOctets, kMaxNarrowTokens);
  read_tile_anew();
  WeightRowSums<kTokens, kSplit> sums = {};
  const auto operands = operands_for<F, kTokens, kSplit>(params, tile);
  const int steps = uniform(F::steps(tile));
  const int per_stage = kTokens == kMaxNarrowTokens ? uniform(F::steps_per_stage(tile)) : 1;
  if (kSplit && !tile.has_warp(warp_index())) {
    skip_stages(reader, steps, per_stage);
  } else if (kOctets == 2 && F::kIsPacked && uniform(tile.tokens) <= 8) {
    multiply_on_mma<F, 1>(sums, operands, reader, steps, per_stage);
  } else {
    multiply_on_mma<F, kOctets>(sums, operands, reader, steps, per_stage);
  }
  apply_gains(sums, operands);
  finish_tile<F>(sums, params, state.board, state.relay, tile);
}

// In the narrowest shape that holds its tokens.
template <typename F>
MOEFUSE_INLINE void compute_tile(const LayerParams& params, BlockState& state, StageReader& reader,
                                 const Tile& tile) {
  read_tile_anew();
  if constexpr (kExperts.may_split_rows()) {
    if (tile.is_split) return compute_tile_as<F, 2, true>(params, state, reader, tile);
  }
  const int tokens = uniform(tile.tokens);
  if (tokens <= 16) return compute_tile_as<F, 2>(params, state, reader, tile);
  if (tokens <= 32) return compute_tile_as<F, 4>(params, state, reader, tile);
  if (tokens <= 48) return compute_tile_as<F, 6>(params, state, reader, tile);
  compute_tile_as<F, kMostTokens / 8>(params, state, reader, tile);
}

extern "C" __global__ void __launch_bounds__(kLayerThreads, 1)
    moefuse_layer(const __grid_constant__ LayerParams params) {
  extern __shared__ BlockState block_state[];
  BlockState& state = block_state[0];

  if (threadIdx.x == 0) {
    state.ring.init_barriers(params, kWarpSize);
    state.board.init_barriers(params);
  }
  set_up(params, state.board);
  route(
      params, state.board, [&](int tile) { compute_logits(params, state.ring.stages, tile); },
      [] {});

  const int warp = warp_index();
  if (warp < kMathWarps) {
    StageReader reader(params, state.ring);
    compute_and_combine(params, state.board, [&]<typename F>(F, const Tile& tile) {
      compute_tile<F>(params, state, reader, tile);
    });
  } else if (warp == kSchedulerWarp) {
    schedule(params, state.board);
  } else if (warp == kWeightWarp) {
    load_weights(params, state.board, state.ring);
  } else {
    gather_tokens(params, state.board, state.ring);
  }
}

}  // namespace moefuse::cuda
