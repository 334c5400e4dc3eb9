// The function `route`, which has only logits and a bias. Needs `kLogitsType`.
#pragma once

#include "cuda/kernels/ptx/sync.cuh"
#include "cuda/kernels/routing/choose.cuh"

namespace moefuse::cuda {

extern "C" __global__ void __launch_bounds__(kRouteWarps* kWarpSize)
    moefuse_route_logits(const __grid_constant__ RouteParams params) {
  // A token is one chain of latencies. Constants here take a router's branches out of it.
  const ChoiceSource& given = params.source;
  const ChoiceSource source = {.logits = {given.logits.data, given.logits.row_stride, kLogitsType},
                               .selection_bias = given.selection_bias,
                               .recorded_ids = given.recorded_ids,
                               .recorded_weights = given.recorded_weights};
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int token = blockIdx.x * kRouteWarps + warp_index();
  if (token < params.tokens) report(source, token, choose(source, token));
}

}  // namespace moefuse::cuda
