// `route` alone: one warp for each token. Needs `kRouting`.
#pragma once

#include "cuda/kernels/choose.cuh"
#include "cuda/kernels/sync.cuh"

namespace moefuse::cuda {

extern "C" __global__ void __launch_bounds__(kRouteWarps* kWarpSize)
    moefuse_route(const __grid_constant__ RouteParams params) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int token = blockIdx.x * kRouteWarps + warp_index();
  if (token >= params.tokens) return;
  const LaneChoice choice = choose(params.source, token);
  const int lane = lane_index();
  if (lane >= kTopK) return;
  *reinterpret_cast<int32_t*>(address_of(params.ids, Element::kI32, token, lane)) = choice.id;
  *reinterpret_cast<float*>(address_of(params.weights, Element::kF32, token, lane)) = choice.weight;
}

}  // namespace moefuse::cuda
