// The router GEMM without wgmma.
#pragma once

#include "cuda/kernels/routing/mma_logits.cuh"

namespace moefuse::cuda {

// For all the block's threads.
template <typename Memory>
MOEFUSE_INLINE void compute_logits(const LayerParams& params, Memory& memory, int tile) {
  if (params.logits_method == LogitsMethod::kSmallMma) {
    MmaLogits<LogitsMethod::kSmallMma, Memory>(params, tile).compute(memory);
  } else {
    MmaLogits<LogitsMethod::kLargeMma, Memory>(params, tile).compute(memory);
  }
}

}  // namespace moefuse::cuda
