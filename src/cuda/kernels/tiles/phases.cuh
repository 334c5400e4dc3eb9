// The first phase: tiles of the router GEMM, and then the experts' inputs.
#pragma once

#include "cuda/kernels/queue/claims.cuh"
#include "cuda/kernels/queue/inputs.cuh"
#include "cuda/kernels/routing/mma_logits.cuh"
#include "cuda/kernels/sm90/logits.cuh"

namespace moefuse::cuda {

MOEFUSE_INLINE int prepare_items(const LayerParams& params) {
  return params.logits_tiles + params.input_items;
}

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

// `earlier` counts the tiles that this block has computed.
MOEFUSE_INLINE void compute_logits(const LayerParams& params, BlockState& state, int tile,
                                   uint32_t earlier) {
  using enum LogitsMethod;
  if (params.logits_method == kSmallMma) {
    MmaLogits<kSmallMma>(params, tile).compute(state);
  } else if constexpr (!kInput.suits_wgmma()) {
    MmaLogits<kLargeMma>(params, tile).compute(state);
  } else if (params.logits_method == kSmallWgmma) {
    WgmmaLogits<kSmallWgmma>(params, state, tile, earlier).compute();
  } else {
    WgmmaLogits<kLargeWgmma>(params, state, tile, earlier).compute();
  }
}

MOEFUSE_INLINE void prepare(const LayerParams& params, BlockState& state, int claimed) {
  uint32_t earlier = 0;
  take_items(params.workspace.prepare, prepare_items(params), claimed, state, [&](int item) {
    if (kInput.has_router() && item < params.logits_tiles) {
      compute_logits(params, state, item, earlier++);
    } else {
      prepare_inputs(params, item - params.logits_tiles);
    }
  });
}

}  // namespace moefuse::cuda
