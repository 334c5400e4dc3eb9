// How activations become 8 bits: a group of one token's values shares one FP32 scale. Groups have
// 128 values in FP8, and 32 as integers.
#pragma once

#include "math/portable.h"

namespace moefuse::math {

constexpr float kFp8Max = 448.0F;
constexpr float kInt8Max = 127.0F;
// Keeps a group's scale and its inverse finite and normal, however small the values.
constexpr float kSmallestGroupMax = 1e-30F;

struct GroupScale {
  // Multiplies a value before it is rounded to FP8.
  float to_fp8;
  // Multiplies it back.
  float from_fp8;
};

MOEFUSE_INLINE GroupScale group_scale(float largest_magnitude) {
  const float largest =
      largest_magnitude < kSmallestGroupMax ? kSmallestGroupMax : largest_magnitude;
  return {kFp8Max / largest, largest * (1.0F / kFp8Max)};
}

}  // namespace moefuse::math
