// The layer kernel's phases, which each GPU generation completes with its own products.
#pragma once

#include "cuda/kernels/epilogue/adjust.cuh"
#include "cuda/kernels/epilogue/combine.cuh"
#include "cuda/kernels/epilogue/intermediate.cuh"
#include "cuda/kernels/queue/inputs.cuh"

// The compiler would call a lambda that holds all the main loops, and ptxas then serialises wgmma.
#define MOEFUSE_INLINE_LAMBDA __attribute__((always_inline))

namespace moefuse::cuda {

// Into L2, so it does not matter which block will read them.
MOEFUSE_INLINE void prefetch_router(const LayerParams& params) {
  constexpr int kLineValues = kLineBytes / bytes_of(kInput.router_weight);
  constexpr int kRowLines = ceil_div(larger(kInput.router_width, 1), kLineValues);
  if constexpr (kInput.has_router()) {
#pragma unroll 1
    for (int expert = blockIdx.x; expert < kNumExperts; expert += gridDim.x) {
#pragma unroll 1
      for (int line = threadIdx.x; line < kRowLines; line += kLayerThreads) {
        prefetch_line(
            address_of(params.router_weight, kInput.router_weight, expert, line * kLineValues));
      }
    }
  }
}

MOEFUSE_INLINE void prefetch_expert_map(const LayerParams& params) {
  const int id = threadIdx.x * (kLineBytes / sizeof(int32_t));
  if (kExperts.has_expert_map && blockIdx.x == 0 && id < kNumExperts)
    prefetch_line(params.expert_map + id);
}

// All that can be done while the earlier kernels are still running, once the barriers exist.
MOEFUSE_INLINE void set_up(const LayerParams& params, Board& board) {
  prefetch_router(params);
  prefetch_expert_map(params);
  for (int e = threadIdx.x; e < kExperts.num_experts; e += kLayerThreads) {
    board.expert_counts[e] = 0;
  }
  __syncthreads();
  if (is_paired(params)) sync_cluster();
}

// The phases that come before the tiles, in which all warps are alike. `compute_logits(tile)` is a
// tile of the router GEMM, and `meanwhile()` runs while other blocks finish theirs.
template <typename ComputeLogits, typename Meanwhile>
MOEFUSE_INLINE void route(const LayerParams& params, Board& board, ComputeLogits compute_logits,
                          Meanwhile meanwhile) {
  const Workspace& workspace = params.workspace;
  // The first claims of all three phases make one trip to L2 between them.
  const int prepare_item = threadIdx.x == 0 ? claim(workspace.prepare) : 0;
  const int dispatch_item =
      threadIdx.x == 0 && !is_self_routed(params) ? claim(workspace.dispatch) : 0;
  make_early_claim(params, board);
  const int items = params.prepare_items;
  take_items(workspace.prepare, items, prepare_item, board, [&](int item) {
    if (kInput.has_router() && item < params.logits_tiles) return compute_logits(item);
    prepare_inputs(params, item - params.logits_tiles);
  });
  meanwhile();
  wait_for_items(workspace.prepare, items);
  if constexpr (kIsHopper) make_late_claim(params, board);
  dispatch(params, board, dispatch_item);
  if constexpr (kHasPeers) collect_slots(params, board);
}

// The scheduler warp's part.
MOEFUSE_INLINE void schedule(const LayerParams& params, Board& board) {
  start_combine(params, board, Scheduler(params, board).run());
  leave(params);
}

// From a tile's sums of products to its results in memory.
template <typename F, typename Sums>
MOEFUSE_INLINE void finish_tile(Sums& sums, const LayerParams& params, const Board& board,
                                Relay& relay, const Tile& tile) {
  adjust<F>(sums, params, board, relay, tile);
  if (tile.is_down()) {
    store_outputs(sums, params, tile);
  } else {
    store_intermediate<F>(sums, params, relay, tile);
  }
}

// The math warps' part. `compute(format, tile)` multiplies and finishes a tile.
template <typename Compute>
MOEFUSE_INLINE void compute_and_combine(const LayerParams& params, Board& board, Compute compute) {
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = board.wait_for_tile(number);
    if (uniform(tile.phase == Phase::kEnd)) break;
    if (kHasPeers && uniform(tile.phase == Phase::kFetch)) {
      fetch_rows(params, board, tile);
    } else {
      with_format(tile, [&](auto format) MOEFUSE_INLINE_LAMBDA { compute(format, tile); });
    }
    // Without uniform registers, it would be spilled during the main loop.
    if constexpr (!kIsHopper) number = tile.number;
    // Hands this warp's stores to the scheduler, which releases them to the other blocks.
    board.tile_stored[number % kTilesInFlight].arrive_as_warp();
  }
  combine(params, board);
}

}  // namespace moefuse::cuda
