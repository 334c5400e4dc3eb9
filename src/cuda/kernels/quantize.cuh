#pragma once

#include "cuda/kernels/numbers.cuh"
#include "cuda/kernels/warp.cuh"
#include "math/quantize.h"

namespace moefuse::cuda {

constexpr int kLanesPerGroup = 8;
constexpr int kValuesPerLane = kBlock / kLanesPerGroup;

// Where one group of 128 FP8 values and its scale go.
struct GroupPlace {
  uint8_t* values;
  float* scale;
};

MOEFUSE_INLINE GroupPlace place_of(const QuantizedRows& rows, int width, int row, int group) {
  return {rows.values + static_cast<int64_t>(row) * padded_width(width) + group * kBlock,
          rows.scales + row * scale_pitch(width) + group};
}

// Eight adjacent lanes quantise one group, 16 values each. The whole warp must call it, so a group
// that does not exist passes `exists = false`.
template <typename Values>
MOEFUSE_INLINE void quantize_group(const Values& values, GroupPlace place, bool exists) {
  float largest = 0.0F;
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) largest = fmaxf(largest, fabsf(values[i]));
  const math::GroupScale scale = math::group_scale(max_across<kLanesPerGroup>(largest));

  const auto word = [&](int i) {
    return narrow_to_fp8(values[i] * scale.to_fp8, values[i + 1] * scale.to_fp8,
                         values[i + 2] * scale.to_fp8, values[i + 3] * scale.to_fp8);
  };
  if (!exists) return;
  const int part = lane_index() % kLanesPerGroup;
  reinterpret_cast<uint4*>(place.values)[part] = {word(0), word(4), word(8), word(12)};
  if (part == 0) *place.scale = scale.from_fp8;
}

}  // namespace moefuse::cuda
