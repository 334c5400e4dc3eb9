// The expert kernel: gather, gate/up, activation, down and combine, in one persistent block for
// each multiprocessor. docs/kernel.md is its map. Needs `kRouting` and `kExperts`.
#pragma once

#include "cuda/kernels/bias.cuh"
#include "cuda/kernels/combine.cuh"
#include "cuda/kernels/dispatch.cuh"
#include "cuda/kernels/intermediate.cuh"
#include "cuda/kernels/loaders.cuh"
#include "cuda/kernels/outputs.cuh"
#include "cuda/kernels/scheduler.cuh"

namespace moefuse::cuda {

constexpr int kMathRegisters = 224;
constexpr int kFeederRegisters = 56;
static_assert(kMathThreads * kMathRegisters + (kExpertsThreads - kMathThreads) * kFeederRegisters <=
              64 * 1024);

template <typename Sums>
MOEFUSE_INLINE void compute_tile(const ExpertsParams& params, BlockState& state,
                                 StageReader& reader, const Tile& tile) {
  Sums sums = {};
  multiply(sums, reader, tile.depth_blocks());
  reader.end_tile();
  add_bias(sums, params, state, tile);
  if (tile.is_down()) {
    store_outputs(sums, params, tile);
  } else {
    store_intermediate(sums, params, state, tile);
  }
}

MOEFUSE_INLINE void compute_tiles(const ExpertsParams& params, BlockState& state) {
  StageReader reader(params, state);
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = state.wait_for_tile(number);
    if (tile.phase == Phase::kEnd) return;
    if (tile.tokens > params.swap_limit) {
      compute_tile<TokenRowSums>(params, state, reader, tile);
    } else if (tile.tokens > 64) {
      compute_tile<WeightRowSums<kMaxSwappedTokens>>(params, state, reader, tile);
    } else if (tile.tokens > 32) {
      compute_tile<WeightRowSums<64>>(params, state, reader, tile);
    } else if (tile.tokens > 16) {
      compute_tile<WeightRowSums<32>>(params, state, reader, tile);
    } else {
      compute_tile<WeightRowSums<16>>(params, state, reader, tile);
    }
    // Hands this warp's stores to the scheduler, which releases them to the other blocks.
    state.tile_stored[number % kTilesInFlight].arrive_as_warp();
  }
}

// All that can be done while the earlier kernels are still running.
MOEFUSE_INLINE void set_up(const ExpertsParams& params, BlockState& state) {
  if (threadIdx.x == 0) state.init_barriers(cluster_blocks(params));
  if (threadIdx.x == kWeightWarp * kWarpSize) {
    for (int bank = 0; bank < (kHasShared ? kBanks : 1); ++bank) {
      prefetch_map(params.banks[bank].gate_up.map);
      prefetch_map(params.banks[bank].down.map);
    }
  }
  for (int e = threadIdx.x; e < kNumExperts; e += kExpertsThreads) state.expert_counts[e] = 0;
  __syncthreads();
  if (params.paired) sync_cluster();
}

extern "C" __global__ void __launch_bounds__(kExpertsThreads, 1)
    moefuse_experts(const __grid_constant__ ExpertsParams params) {
  extern __shared__ BlockState block_state[];
  BlockState& state = block_state[0];
  const int warp = warp_index();

  let_next_kernel_start();
  set_up(params, state);
  wait_for_earlier_kernels();
  if (threadIdx.x == kExpertsThreads - 1 && rank_in_cluster() == 0) {
    state.first_position = claim_position(params);
  }
  dispatch(params, state);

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
