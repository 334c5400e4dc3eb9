// A call's first kernel, and the only one that reads x. It computes the logits, quantises x and
// zeroes the counters. Needs `kInput`.
#pragma once

#include "cuda/kernels/large_logits.cuh"
#include "cuda/kernels/logits.cuh"
#include "cuda/kernels/quantize.cuh"

namespace moefuse::cuda {

MOEFUSE_INLINE void zero_counters(const Workspace& workspace) {
  if (blockIdx.x + 1 != gridDim.x) return;
  for (int i = threadIdx.x; i < workspace.num_counters; i += blockDim.x) workspace.counters[i] = 0;
}

// Groups are numbered through all the tokens, and this warp takes `kGroupsPerWarp` of them.
MOEFUSE_INLINE void quantize_input(const PrepareParams& params, int first_group) {
  constexpr int kRowGroups = ceil_div(kInput.hidden, kBlock);
  constexpr int kGroupsAtOnce = kWarpSize / kLanesPerGroup;
  constexpr int kRounds = kGroupsPerWarp / kGroupsAtOnce;
  using Values = Packed<kInput.x, kValuesPerLane>;
  const auto index = [&](int round) {
    return first_group + round * kGroupsAtOnce + lane_index() / kLanesPerGroup;
  };

  Values values[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int token = index(round) / kRowGroups;
    const int column =
        index(round) % kRowGroups * kBlock + lane_index() % kLanesPerGroup * kValuesPerLane;
    if (token < params.tokens && column < kInput.hidden) {
      values[round] = Values::load<kInput.aligned>(address_of(params.x, kInput.x, token, column));
    }
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int token = index(round) / kRowGroups;
    const int group = index(round) % kRowGroups;
    quantize_group(values[round], place_of(params.workspace.input, kInput.hidden, token, group),
                   token < params.tokens);
  }
}

template <LogitsTiling kTiling>
MOEFUSE_INLINE void prepare(const PrepareParams& params) {
  let_next_kernel_start();
  const int quantize_block = static_cast<int>(blockIdx.x) - params.logits_blocks;
  if (kInput.num_logits > 0 && quantize_block < 0) {
    const LogitsTile<kTiling.tokens, kTiling.experts, kTiling.warps> tile(params);
    tile.prefetch_weights();
    wait_for_earlier_kernels();
    tile.compute();
  } else {
    wait_for_earlier_kernels();
    zero_counters(params.workspace);
    quantize_input(params, (quantize_block * kTiling.warps + warp_index()) * kGroupsPerWarp);
  }
}

extern "C" __global__ void __launch_bounds__(kSmallLogits.warps* kWarpSize, 1)
    moefuse_prepare_small(const __grid_constant__ PrepareParams params) {
  prepare<kSmallLogits>(params);
}

extern "C" __global__ void __launch_bounds__(kMediumLogits.warps* kWarpSize, 2)
    moefuse_prepare_medium(const __grid_constant__ PrepareParams params) {
  prepare<kMediumLogits>(params);
}

// Only for aligned BF16 inputs and router weights.
extern "C" __global__ void __launch_bounds__(kLargeLogits.warps* kWarpSize, 1)
    moefuse_prepare_large(const __grid_constant__ LargePrepareParams params) {
  extern __shared__ LargeLogitsTile::Shared logits_shared[];
  let_next_kernel_start();
  const LargeLogitsTile tile(params, logits_shared[0]);
  wait_for_earlier_kernels();
  zero_counters(params.common.workspace);
  tile.compute();
}

}  // namespace moefuse::cuda
