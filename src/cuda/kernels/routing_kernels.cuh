// The kernels that give each token a warp. Needs `kRouting`.
#pragma once

#include "cuda/kernels/choose.cuh"
#include "cuda/kernels/sync.cuh"

namespace moefuse::cuda {

MOEFUSE_INLINE int start_token() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  return blockIdx.x * kRoutingWarps + warp_index();
}

// Writes each token's choice to the caller's tensors.
extern "C" __global__ void __launch_bounds__(kRoutingWarps* kWarpSize)
    moefuse_route(const __grid_constant__ RouteParams params) {
  const int token = start_token();
  if (token >= params.tokens) return;
  const LaneChoice choice = choose(params.source, token);
  const int lane = lane_index();
  if (lane >= kTopK) return;
  *reinterpret_cast<int32_t*>(address_of(params.ids, Element::kI32, token, lane)) = choice.id;
  *reinterpret_cast<float*>(address_of(params.weights, Element::kF32, token, lane)) = choice.weight;
}

// Adds each of a token's slots to its expert's list. Every list has room for the worst case, so
// there is no second pass to sort them.
extern "C" __global__ void __launch_bounds__(kRoutingWarps* kWarpSize)
    moefuse_dispatch(const __grid_constant__ DispatchParams params) {
  const int token = start_token();
  if (token >= params.tokens) return;
  const LaneChoice choice = choose(params.source, token);
  if (lane_index() >= kTopK) return;

  const Workspace& workspace = params.workspace;
  const int slot = token * kTopK + lane_index();
  workspace.ids[slot] = choice.id;
  workspace.weights[slot] = choice.weight;
  if (choice.id == kSkipped) return;
  const uint32_t position = atomicAdd(workspace.expert_counts + choice.id * kCounterStride, 1U);
  workspace.expert_slots[choice.id * workspace.slot_capacity + position] = slot;
}

}  // namespace moefuse::cuda
