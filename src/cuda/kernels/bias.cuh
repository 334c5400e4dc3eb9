#pragma once

#include "cuda/kernels/multiply.cuh"
#include "cuda/kernels/numbers.cuh"

namespace moefuse::cuda {

// Adds a projection's bias, if it has one, to a tile's sums. Each thread fetches one row's.
template <typename Sums>
MOEFUSE_INLINE void add_bias(Sums& sums, const ExpertsParams& params, BlockState& state,
                             const Tile& tile) {
  static_assert(kMathThreads == kTileWeightRows);
  const Matrix& bias = tile.weights(params).bias;
  if (!kExperts.has_bias || bias.data == nullptr) return;
  const int rows = tile.is_down() ? kHidden : kHalves * tile.expert_width();
  const int row = tile.first_weight_row(threadIdx.x / kBlock) + threadIdx.x % kBlock;
  const float value = row < rows ? load_float(bias, tile.expert, row) : 0.0F;

  sync_math_warps();  // The exchange's last contents have been read.
  state.exchange[threadIdx.x / kBlock][threadIdx.x % kBlock] = value;
  sync_math_warps();  // Its new contents are complete.
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    auto& fragment = sums.halves[half];
#pragma unroll
    for (int i = 0; i < 4 * fragment.kOctets; ++i) {
      fragment.at(i / 2 % 2, i / 4, i % 2) +=
          state.exchange[half][sums.weight_row(i / 2 % 2, i / 4, i % 2)];
    }
  }
}

}  // namespace moefuse::cuda
