// The router's arithmetic on single values.
#pragma once

#include "math/portable.h"

namespace moefuse::math {

// exp(-|x|), which cannot overflow.
MOEFUSE_INLINE float decay(float x) { return exp(x < 0.0F ? x : -x); }

MOEFUSE_INLINE float sigmoid(float x) {
  const float e = decay(x);
  return divide(x < 0.0F ? e : 1.0F, 1.0F + e);
}

// log(1 + e) loses e's low bits in the addition, which is all of softplus's negative tail. This
// takes it as 2 atanh(z), z = e / (2 + e) <= 1/3, where seven terms reach FP32's precision. Unlike
// the usual corrections, the series needs no log1p and survives fast-math.
MOEFUSE_INLINE float softplus(float x) {
  const float e = decay(x);
  const float twice_z = divide(e, 1.0F + 0.5F * e);
  const float z2 = 0.25F * twice_z * twice_z;
  float series = 1.0F / 13.0F;
  series = series * z2 + 1.0F / 11.0F;
  series = series * z2 + 1.0F / 9.0F;
  series = series * z2 + 1.0F / 7.0F;
  series = series * z2 + 1.0F / 5.0F;
  series = series * z2 + 1.0F / 3.0F;
  series = series * z2 + 1.0F;
  return (x > 0.0F ? x : 0.0F) + twice_z * series;
}

MOEFUSE_INLINE float sqrt_softplus(float x) { return sqrt(softplus(x)); }

// Experts are ranked on integers, so that NaN has a place and "cannot be chosen" lies below it.
MOEFUSE_CONSTANT uint32_t kExcludedKey = 0;
MOEFUSE_CONSTANT uint32_t kNanKey = 1;

// Keeps the order of floats, with -0 equal to +0.
MOEFUSE_INLINE uint32_t rank_key(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return kNanKey;
  return bits == magnitude ? 0x80000000U + magnitude : 0x80000000U - magnitude;
}

// The inverse of `rank_key`.
MOEFUSE_INLINE float key_value(uint32_t key) {
  return from_bits(key >= 0x80000000U ? key - 0x80000000U : 0x80000000U | (0x80000000U - key));
}

// score / (max(sum, norm_min) + norm_eps), where 0/0 is 0.
MOEFUSE_INLINE float normalize(float score, float sum, float norm_min, float norm_eps) {
  const float denominator = (sum < norm_min ? norm_min : sum) + norm_eps;
  return denominator == 0.0F ? 0.0F : score / denominator;
}

}  // namespace moefuse::math
