// `route` alone: one warp for each token. Needs `kRouting`.
#pragma once

#include "cuda/kernels/ptx/sync.cuh"
#include "cuda/kernels/routing/choose.cuh"

namespace moefuse::cuda {

extern "C" __global__ void __launch_bounds__(kRouteWarps* kWarpSize)
    moefuse_route(const __grid_constant__ RouteParams params) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int token = blockIdx.x * kRouteWarps + warp_index();
  if (token < params.tokens) report(params.source, token, choose(params.source, token));
}

}  // namespace moefuse::cuda
