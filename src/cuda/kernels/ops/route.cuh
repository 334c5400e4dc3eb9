// A router's choice of experts, and the shared expert's weight: one warp for each token.
#pragma once

#include "cuda/kernels/ptx/sync.cuh"
#include "cuda/kernels/routing/mma_logits.cuh"

namespace moefuse::cuda {

extern "C" __global__ void __launch_bounds__(kRouteWarps* kWarpSize)
    moefuse_route(const __grid_constant__ RouteParams params) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int token = blockIdx.x * kRouteWarps + warp_index();
  if (token < params.tokens) report(params.source, token, choose(params.source, token));
}

extern "C" __global__ void __launch_bounds__(kRouteWarps* kWarpSize)
    moefuse_gate_shared(const __grid_constant__ LayerParams params) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int token = blockIdx.x * kRouteWarps + warp_index();
  if (kInput.has_shared_gate() && token < params.tokens) gate_shared_expert(params, token);
}

}  // namespace moefuse::cuda
