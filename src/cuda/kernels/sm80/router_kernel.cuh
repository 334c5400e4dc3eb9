// The router GEMM alone: a block for each of its tiles. Needs `kInput` and `kRouting`.
#pragma once

#include "cuda/kernels/sm80/logits.cuh"

namespace moefuse::cuda {

using RouterMemory = SwizzledRows<640>;
static_assert(sizeof(RouterMemory) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kLayerThreads, 1)
    moefuse_logits(const __grid_constant__ LayerParams params) {
  extern __shared__ RouterMemory router_memory[];
  compute_logits(params, *router_memory, blockIdx.x);
}

}  // namespace moefuse::cuda
