// The layer: router, gather, gate/up, activation, down and combine, in one persistent block for
// each multiprocessor. docs/kernel.md is its map. Needs `kInput`, `kRouting` and `kExperts`.
#pragma once

#include "cuda/kernels/epilogue/adjust.cuh"
#include "cuda/kernels/epilogue/combine.cuh"
#include "cuda/kernels/epilogue/intermediate.cuh"
#include "cuda/kernels/epilogue/outputs.cuh"
#include "cuda/kernels/peers/exchange.cuh"
#include "cuda/kernels/queue/scheduler.cuh"
#include "cuda/kernels/sm90/multiply_bf16.cuh"
#include "cuda/kernels/sm90/multiply_fp8.cuh"
#include "cuda/kernels/sm90/weights.cuh"
#include "cuda/kernels/tiles/gather.cuh"
#include "cuda/kernels/tiles/phases.cuh"

namespace moefuse::cuda {

constexpr int kMathRegisters = 224;
constexpr int kFeederRegisters = 56;
static_assert(kMathThreads * kMathRegisters + (kLayerThreads - kMathThreads) * kFeederRegisters <=
              64 * 1024);

template <typename F, typename Sums>
MOEFUSE_INLINE void compute_tile_as(const LayerParams& params, BlockState& state,
                                    StageReader& reader, const Tile& tile) {
  Sums sums = {};
  const int steps = uniform(F::steps(tile));
  if constexpr (F::kIsNative) {
    multiply_fp8(sums, reader, steps);
  } else {
    multiply_bf16<F>(sums, params, reader, tile, steps);
  }
  reader.end_tile();
  adjust<F>(sums, params, state, tile);
  if (tile.is_down()) {
    store_outputs(sums, params, tile);
  } else {
    store_intermediate<F>(sums, params, state, tile);
  }
}

// In the narrowest shape that holds its tokens.
template <typename F>
MOEFUSE_INLINE void compute_tile(const LayerParams& params, BlockState& state, StageReader& reader,
                                 const Tile& tile) {
  if constexpr (kExperts.may_split_tiles()) {
    if (params.splits_tiles) {
      return compute_tile_as<F, WeightRowSums<kMaxNarrowTokens, true>>(params, state, reader, tile);
    }
  }
  const int tokens = uniform(tile.tokens);
  if constexpr (F::kIsNative) {
    if (tokens > params.swap_limit) {
      return compute_tile_as<F, TokenRowSums>(params, state, reader, tile);
    }
    if (tokens > kMaxNarrowTokens && tokens <= 32) {
      return compute_tile_as<F, WeightRowSums<32>>(params, state, reader, tile);
    }
  } else if (tokens > kMaxSwappedTokens) {
    return compute_tile_as<F, WeightRowSums<kTileTokens>>(params, state, reader, tile);
  }
  if (tokens > kMaxNarrowTokens) {
    return compute_tile_as<F, WeightRowSums<kMaxSwappedTokens>>(params, state, reader, tile);
  }
  compute_tile_as<F, WeightRowSums<kMaxNarrowTokens>>(params, state, reader, tile);
}

MOEFUSE_INLINE void compute_tiles(const LayerParams& params, BlockState& state) {
  StageReader reader(params, state);
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = state.wait_for_tile(number);
    if (uniform(tile.phase == Phase::kEnd)) return;
    if (kHasPeers && uniform(tile.phase == Phase::kFetch)) {
      fetch_rows(params, state, tile);
    } else {
      with_format(tile, [&]<typename F>(F) { compute_tile<F>(params, state, reader, tile); });
    }
    // Hands this warp's stores to the scheduler, which releases them to the other blocks.
    state.tile_stored[number % kTilesInFlight].arrive_as_warp();
  }
}

// All that can be done while the earlier kernels are still running.
MOEFUSE_INLINE void set_up(const LayerParams& params, BlockState& state) {
  if (threadIdx.x == 0) state.init_barriers(params);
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
  prefetch_router(params);
  prefetch_expert_map(params);
  for (int e = threadIdx.x; e < kExperts.num_experts; e += kLayerThreads) {
    state.expert_counts[e] = 0;
  }
  __syncthreads();
  if (params.paired) sync_cluster();
}

// The phases that come before the tiles, in which all warps are alike.
MOEFUSE_INLINE void route(const LayerParams& params, BlockState& state) {
  const Workspace& workspace = params.workspace;
  // The first claims of all three phases make one trip to L2 between them.
  const int prepare_item = threadIdx.x == 0 ? claim(workspace.prepare) : 0;
  const int dispatch_item =
      threadIdx.x == 0 && !is_self_routed(params) ? claim(workspace.dispatch) : 0;
  if (threadIdx.x == kSchedulerWarp * kWarpSize && rank_in_cluster() == 0) {
    state.first_position = claim_position(params);
  }
  prepare(params, state, prepare_item);
  if (params.warm_steps > 0 && threadIdx.x == kWeightWarp * kWarpSize) {
    prefetch_first_experts(params, state);
  }
  wait_for_items(workspace.prepare, prepare_items(params));
  dispatch(params, state, dispatch_item);
  if constexpr (kHasPeers) collect_slots(params, state);
}

extern "C" __global__ void __launch_bounds__(kLayerThreads, 1)
    moefuse_layer(const __grid_constant__ LayerParams params) {
  extern __shared__ BlockState block_state[];
  BlockState& state = block_state[0];

  // Its waiting blocks could keep a peer that shares the GPU from starting.
  if constexpr (!kHasPeers) let_next_kernel_start();
  set_up(params, state);
  wait_for_earlier_kernels();
  route(params, state);

  // No thread may return before this branch, or ptxas holds every role to the same 168 registers.
  const int warp = warp_index();
  if (warp < kMathWarps) {
    grow_registers_to<kMathRegisters>();
    compute_tiles(params, state);
    combine(params, state);
  } else {
    shrink_registers_to<kFeederRegisters>();
    if (warp == kSchedulerWarp) {
      Scheduler(params, state).run();
    } else if (warp == kWeightWarp) {
      load_weights(params, state);
    } else {
      gather_tokens(params, state);
    }
  }
}

}  // namespace moefuse::cuda
