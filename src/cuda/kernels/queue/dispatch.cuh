// The second phase: chooses each token's experts, and counts each expert's slots. All the block's
// warps take part, one token to a warp.
#pragma once

#include "cuda/kernels/queue/claims.cuh"

namespace moefuse::cuda {

// Every expert's list has room for the worst case, so no second pass has to sort the slots.
MOEFUSE_INLINE void add_to_list(const Workspace& workspace, int expert, int slot) {
  const uint32_t position = atomicAdd(workspace.expert_counts + expert * kCounterStride, 1U);
  workspace.expert_slots[expert * workspace.slot_capacity + position] = slot;
}

// For all the block's threads, once the lists are complete.
MOEFUSE_INLINE void read_counts(const LayerParams& params, Board& board) {
  for (int expert = threadIdx.x; expert < kExperts.num_experts; expert += kLayerThreads) {
    board.expert_counts[expert] = params.workspace.expert_counts[expert * kCounterStride];
  }
  __syncthreads();
}

// From here on, an id is a place among the experts of this GPU.
MOEFUSE_INLINE int mapped_id(const LayerParams& params, int id) {
  if (!kExperts.has_expert_map || id == kSkipped) return id;
  const int place = params.expert_map[id];
  return place >= 0 && place < kExperts.num_experts ? place : kSkipped;
}

MOEFUSE_INLINE void route_token(const LayerParams& params, Board& board, int token) {
  LaneChoice choice = choose(params.source, token);
  if (!is_self_routed(params) || blockIdx.x == 0) report(params.source, token, choice);
  if (lane_index() >= kTopK) return;
  choice.id = mapped_id(params, choice.id);
  const int slot = token * kTopK + lane_index();
  if (is_self_routed(params)) {
    board.ids[slot] = choice.id;
    board.routing_weights[slot] = choice.weight;
    if (has_weights(choice.id)) atomicAdd(&board.expert_counts[choice.id], 1);
    return;
  }
  const Workspace& workspace = params.workspace;
  workspace.ids[slot] = choice.id;
  workspace.weights[slot] = choice.weight;
  if (!kHasPeers && has_weights(choice.id)) add_to_list(workspace, choice.id, slot);
}

// The warps of all `items` take the tokens in turn.
MOEFUSE_INLINE void route_tokens(const LayerParams& params, Board& board, int item, int items) {
#pragma unroll 1
  for (int token = item * kLayerWarps + warp_index(); token < params.tokens;
       token += items * kLayerWarps) {
    route_token(params, board, token);
  }
}

MOEFUSE_INLINE void dispatch(const LayerParams& params, Board& board, int claimed) {
  if (is_self_routed(params)) {
    route_tokens(params, board, 0, 1);
    __syncthreads();
  } else {
    const Workspace& workspace = params.workspace;
    const int items = smaller(ceil_div(params.tokens, kLayerWarps), gridDim.x);
    take_items(workspace.dispatch, items, claimed, board,
               [&](int item) { route_tokens(params, board, item, items); });
    wait_for_items(workspace.dispatch, items);
    if constexpr (!kHasPeers) read_counts(params, board);
  }
}

}  // namespace moefuse::cuda
