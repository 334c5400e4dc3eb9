// A call's first kernel, and the only one that reads x. It computes the logits, quantises x and
// zeroes the counters. Needs `kInput`.
#pragma once

#include "cuda/kernels/mma_logits.cuh"
#include "cuda/kernels/quantize.cuh"
#include "cuda/kernels/wgmma_logits.cuh"

namespace moefuse::cuda {

constexpr int kRowGroups = ceil_div(kInput.hidden, kBlock);

MOEFUSE_INLINE void zero_counters(const Workspace& workspace) {
  if (blockIdx.x + 1 != gridDim.x) return;
  for (int i = threadIdx.x; i < workspace.num_counters; i += blockDim.x) workspace.counters[i] = 0;
}

// Groups are numbered through all the tokens, and this warp takes `kGroupsPerWarp` of them.
MOEFUSE_INLINE void quantize_groups(const PrepareParams& params, int first_group) {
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

// The blocks that have no logits to compute.
template <LogitsTiling kTiling>
MOEFUSE_INLINE void quantize_inputs(const PrepareParams& params) {
  wait_for_earlier_kernels();
  zero_counters(params.workspace);
  const int warps = (gridDim.x - params.logits_blocks) * kTiling.warps;
  const int warp = (blockIdx.x - params.logits_blocks) * kTiling.warps + warp_index();
#pragma unroll 1
  for (int first = warp * kGroupsPerWarp; first < params.tokens * kRowGroups;
       first += warps * kGroupsPerWarp) {
    quantize_groups(params, first);
  }
}

template <LogitsTiling kTiling>
MOEFUSE_INLINE void prepare_on_mma(const PrepareParams& params) {
  let_next_kernel_start();
  if (kInput.num_logits == 0 || blockIdx.x >= params.logits_blocks) {
    return quantize_inputs<kTiling>(params);
  }
  const MmaLogits<kTiling.tokens, kTiling.experts, kTiling.warps> logits(params);
  logits.prefetch_weights();
  wait_for_earlier_kernels();
  logits.compute();
}

extern __shared__ SwizzledTile<8> dynamic_shared[];

template <LogitsTiling kTiling>
MOEFUSE_INLINE void prepare_on_wgmma(const BoxedPrepareParams& params) {
  using Logits = WgmmaLogits<kTiling>;
  let_next_kernel_start();
  if (blockIdx.x >= params.common.logits_blocks) return quantize_inputs<kTiling>(params.common);
  const Logits logits(params, *reinterpret_cast<typename Logits::Shared*>(dynamic_shared));
  wait_for_earlier_kernels();
  zero_counters(params.common.workspace);
  logits.compute();
}

extern "C" __global__ void __launch_bounds__(kSmallMmaLogits.warps* kWarpSize, 1)
    moefuse_prepare_small_mma(const __grid_constant__ PrepareParams params) {
  prepare_on_mma<kSmallMmaLogits>(params);
}

extern "C" __global__ void __launch_bounds__(kLargeMmaLogits.warps* kWarpSize, 2)
    moefuse_prepare_large_mma(const __grid_constant__ PrepareParams params) {
  prepare_on_mma<kLargeMmaLogits>(params);
}

extern "C" __global__ void __launch_bounds__(kSmallWgmmaLogits.warps* kWarpSize, 2)
    moefuse_prepare_small_wgmma(const __grid_constant__ BoxedPrepareParams params) {
  prepare_on_wgmma<kSmallWgmmaLogits>(params);
}

extern "C" __global__ void __launch_bounds__(kLargeWgmmaLogits.warps* kWarpSize, 1)
    moefuse_prepare_large_wgmma(const __grid_constant__ BoxedPrepareParams params) {
  prepare_on_wgmma<kLargeWgmmaLogits>(params);
}

}  // namespace moefuse::cuda
