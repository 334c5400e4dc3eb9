// The layer: router, gather, gate/up, activation, down and combine, in one persistent block for
// each multiprocessor. docs/kernel.md is its map. Needs `kInput`, `kRouting` and `kExperts`.
#pragma once

#include "cuda/kernels/sm90/finish_mxfp4.cuh"
#include "cuda/kernels/sm90/logits.cuh"
#include "cuda/kernels/sm90/multiply_bf16.cuh"
#include "cuda/kernels/sm90/multiply_fp8.cuh"
#include "cuda/kernels/sm90/multiply_mxfp4.cuh"
#include "cuda/kernels/sm90/split_halves.cuh"
#include "cuda/kernels/sm90/weights.cuh"
#include "cuda/kernels/tiles/gather.cuh"
#include "cuda/kernels/tiles/phases.cuh"

namespace moefuse::cuda {

constexpr int kMathRegisters = 224;
constexpr int kFeederRegisters = 56;
static_assert(kMathThreads * kMathRegisters + (kLayerThreads - kMathThreads) * kFeederRegisters <=
              64 * 1024);

// Packed weights have a main loop for this many tokens too.
constexpr int kShortTileTokens = 96;

struct BlockState {
  // The router GEMM borrows its stages before the first tile.
  Ring ring;
  alignas(16) Relay relay;
  Board board;
  LogitsBarriers logits;
  Handover handover;
};
static_assert(sizeof(BlockState) <= kSharedBytes);

template <typename F, typename Sums>
MOEFUSE_INLINE void compute_tile_as(const LayerParams& params, BlockState& state,
                                    StageReader& reader, const Tile& tile) {
  Sums sums = {};
  const int steps = uniform(F::steps(tile));
  if constexpr (F::kIsNative) {
    multiply_fp8(sums, reader, steps);
  } else if constexpr (is_fp8(F::kRows)) {
    RowLevels<F> levels(params, tile, reader,
                        Sums::kIsNarrow ? uniform(F::steps_per_stage(tile)) : 1);
    multiply_mxfp4(sums, levels, reader, steps);
    finish_mxfp4(sums, levels, params, state.relay, tile);
  } else {
    multiply_bf16<F>(sums, params, reader, tile, steps);
  }
  reader.end_tile();
  finish_tile<F>(sums, params, state.board, state.relay, tile);
}

// In the narrowest shape that holds its tokens.
template <typename F>
MOEFUSE_INLINE void compute_tile(const LayerParams& params, BlockState& state, StageReader& reader,
                                 const Tile& tile) {
  if constexpr (kExperts.may_split_rows()) {
    if (uniform(tile.is_split)) {
      return compute_tile_as<F, WeightRowSums<kMaxNarrowTokens, true>>(params, state, reader, tile);
    }
  }
  const int tokens = uniform(tile.tokens);
  if constexpr (F::kIsNative) {
    if (tokens > params.swap_limit) {
      return compute_tile_as<F, TokenRowSums>(params, state, reader, tile);
    }
  } else if constexpr (F::kKind.lies_as_wgmma_reads()) {
    if (tokens > kMaxSwappedTokens)
      return compute_tile_as<F, TokenRowSums>(params, state, reader, tile);
  } else if (tokens > (F::kIsPacked ? kShortTileTokens : kMaxSwappedTokens)) {
    return compute_tile_as<F, WeightRowSums<kTileTokens>>(params, state, reader, tile);
  }
  if constexpr (F::kIsPacked) {
    if (tokens > kMaxSwappedTokens)
      return compute_tile_as<F, WeightRowSums<kShortTileTokens>>(params, state, reader, tile);
  }
  // With 16-bit weights, the memory sets the pace up to 64 tokens.
  if constexpr (F::kIsNative || F::kIsPacked) {
    if (tokens > kMaxNarrowTokens && tokens <= 32) {
      return compute_tile_as<F, WeightRowSums<32>>(params, state, reader, tile);
    }
  }
  if (tokens > kMaxNarrowTokens) {
    return compute_tile_as<F, WeightRowSums<kMaxSwappedTokens>>(params, state, reader, tile);
  }
  compute_tile_as<F, WeightRowSums<kMaxNarrowTokens>>(params, state, reader, tile);
}

template <typename F>
MOEFUSE_INLINE void compute_half(const LayerParams& params, BlockState& state, StageReader& reader,
                                 const Tile& tile) {
  WeightRowSums<kMaxNarrowTokens> sums = {};
  if (rank_in_cluster() == 0) state.handover.invite();
  const int steps = uniform(F::steps(tile));
  if constexpr (F::kIsNative) {
    multiply_fp8_half(sums.halves[0], reader, steps);
  } else {
    multiply_bf16_half(sums.halves[0], reader, steps);
  }
  reader.end_tile();
  if (rank_in_cluster() != 0)
    return state.handover.send(sums.halves[0], state.relay, tile.gate_up_number);
  sums.halves[1] = state.handover.receive(state.relay, tile.gate_up_number);
  finish_tile<F>(sums, params, state.board, state.relay, tile);
}

MOEFUSE_INLINE void set_up(const LayerParams& params, BlockState& state) {
  if (threadIdx.x == 0) {
    state.logits.init(params);
    state.handover.init();
    // The lane that asks for the boxes, and those that bring a scale for each half.
    state.ring.init_barriers(params, 1 + kHalves);
    state.board.init_barriers(params);
    fence_async_proxy();  // The barriers exist before the first box lands on them.
  }
  if (threadIdx.x == kWeightWarp * kWarpSize) {
    if (is_on_wgmma(params.logits_method)) {
      prefetch_map(params.router_input_map);
      prefetch_map(params.router_weight_map);
    }
#pragma unroll
    for (const BankWeights& bank : params.banks) {
#pragma unroll
      for (const MatrixWeights& matrix : bank.matrices) prefetch_map(matrix.map);
    }
  }
  set_up(params, state.board);
}

extern "C" __global__ void __launch_bounds__(kLayerThreads, 1)
    moefuse_layer(const __grid_constant__ LayerParams params) {
  extern __shared__ BlockState block_state[];
  BlockState& state = block_state[0];

  // Its waiting blocks could keep a peer that shares the GPU from starting.
  if constexpr (!kHasPeers) let_next_kernel_start();
  set_up(params, state);
  wait_for_earlier_kernels();
  uint32_t earlier = 0;
  route(
      params, state.board,
      [&](int tile) { compute_logits(params, state.ring.stages, state.logits, tile, earlier++); },
      [&] { prefetch_first_experts(params); });

  // No thread may return before this branch, or ptxas holds every role to the same 168 registers.
  const int warp = warp_index();
  if (warp < kMathWarps) {
    grow_registers_to<kMathRegisters>();
    StageReader reader(params, state.ring);
    compute_and_combine(params, state.board,
                        [&]<typename F>(F, const Tile& tile) MOEFUSE_INLINE_LAMBDA {
                          if constexpr (F::kHasOneHalf) {
                            compute_half<F>(params, state, reader, tile);
                          } else {
                            compute_tile<F>(params, state, reader, tile);
                          }
                        });
  } else {
    shrink_registers_to<kFeederRegisters>();
    if (warp == kSchedulerWarp) {
      schedule(params, state.board);
    } else if (warp == kWeightWarp) {
      load_weights(params, state.board, state.ring);
    } else {
      gather_tokens(params, state.board, state.ring);
    }
  }
}

}  // namespace moefuse::cuda
