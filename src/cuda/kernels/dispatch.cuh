// How the expert kernel begins: it chooses each token's experts, and counts each expert's slots.
// All the block's warps take part, one token to a warp.
#pragma once

#include "cuda/kernels/block_state.cuh"

namespace moefuse::cuda {

constexpr int kBlockWarps = kExpertsThreads / kWarpSize;

MOEFUSE_INLINE void route_token(const ExpertsParams& params, BlockState& state, int token) {
  const LaneChoice choice = choose(params.source, token);
  if (lane_index() >= kTopK) return;
  const int slot = token * kTopK + lane_index();
  const bool is_used = choice.id != kSkipped;
  if (is_self_routed(params)) {
    state.ids[slot] = choice.id;
    state.routing_weights[slot] = choice.weight;
    if (is_used) atomicAdd(&state.expert_counts[choice.id], 1);
    return;
  }
  // Every expert's list has room for the worst case, so no second pass has to sort the slots.
  const Workspace& workspace = params.workspace;
  workspace.ids[slot] = choice.id;
  workspace.weights[slot] = choice.weight;
  if (!is_used) return;
  const uint32_t position = atomicAdd(workspace.expert_counts + choice.id * kCounterStride, 1U);
  workspace.expert_slots[choice.id * workspace.slot_capacity + position] = slot;
}

MOEFUSE_INLINE void route_tokens(const ExpertsParams& params, BlockState& state, int first,
                                 int end) {
#pragma unroll 1
  for (int token = first + warp_index(); token < end; token += kBlockWarps) {
    route_token(params, state, token);
  }
  __syncthreads();
}

// Batches of tokens are claimed, like tiles, so that the blocks
// that are resident can finish without those that are not.
MOEFUSE_INLINE void route_between_blocks(const ExpertsParams& params, BlockState& state) {
  const Workspace& workspace = params.workspace;
  const int batch = round_up(ceil_div(params.tokens, gridDim.x), kBlockWarps);
  const auto claim = [&] { return atomicAdd(workspace.tokens_claimed, batch); };
  int next = threadIdx.x == 0 ? claim() : 0;
  while (true) {
    if (threadIdx.x == 0) state.first_token = next;
    __syncthreads();
    const int first = state.first_token;
    if (first >= params.tokens) break;
    const int end = min(first + batch, params.tokens);
    route_tokens(params, state, first, end);
    if (threadIdx.x == 0) {
      next = claim();
      // Releases the batch's ids, weights and list entries.
      add_release(workspace.tokens_routed, end - first);
    }
  }
  // Acquires every batch's, and the barrier passes that on to the other threads.
  if (threadIdx.x == 0) wait_for_count(workspace.tokens_routed, params.tokens);
  __syncthreads();
  for (int expert = threadIdx.x; expert < kNumExperts; expert += kExpertsThreads) {
    state.expert_counts[expert] = workspace.expert_counts[expert * kCounterStride];
  }
  __syncthreads();
}

MOEFUSE_INLINE void dispatch(const ExpertsParams& params, BlockState& state) {
  if (is_self_routed(params)) {
    route_tokens(params, state, 0, params.tokens);
  } else {
    route_between_blocks(params, state);
  }
}

}  // namespace moefuse::cuda
