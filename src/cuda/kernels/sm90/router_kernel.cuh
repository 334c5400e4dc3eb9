// The router GEMM alone: a block for each of its tiles. Needs `kInput` and `kRouting`.
#pragma once

#include "cuda/kernels/sm90/logits.cuh"

namespace moefuse::cuda {

struct RouterState {
  SwizzledRows<1536> memory;
  LogitsBarriers barriers;
};
static_assert(sizeof(RouterState) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kLayerThreads, 1)
    moefuse_logits(const __grid_constant__ LayerParams params) {
  extern __shared__ RouterState router_state[];
  if (threadIdx.x == 0) router_state->barriers.init(params);
  fence_async_proxy();  // The barriers exist before the first box lands on them.
  __syncthreads();
  let_next_kernel_start();
  wait_for_earlier_kernels();
  compute_logits(params, router_state->memory, router_state->barriers, blockIdx.x, 0);
}

}  // namespace moefuse::cuda
