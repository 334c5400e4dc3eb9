// What a decoder of quantised weights is, and the two ways in which one applies a scale.
#pragma once

#include "cuda/kernels/formats/numbers.cuh"

namespace moefuse::cuda {

// The 16 bytes that a thread takes of one row in each step.
using Codes = Packed<DType::kI32, 4>;

enum class ScaleKind : uint8_t {
  // It is exact in BF16.
  kShort,
  // It has more significant bits.
  kLong,
  // Two of e4m3, for the first and the second half of the codes.
  kTwoFp8,
};

// Each format specialises it, with these members:
//   set_scale(bits, dtype)  takes the scale of the next codes, as it lies in memory
//   pair(codes, i)          is the step's pair number i as BF16, rounded once; rows.cuh has the
//   order.
//                           `codes` start with the run of four pairs that it lies in
//   kGain                   multiplies the sums in the end
template <DType kCode, ScaleKind kScale>
class Decoder;

// For codes that are widened to FP32.
class FloatScale {
 public:
  static constexpr float kGain = 1.0F;
  MOEFUSE_INLINE void set_scale(uint32_t bits, DType dtype) { scale_ = value_of(bits, dtype); }

 protected:
  MOEFUSE_INLINE uint32_t scaled(float2 values) const {
    return narrow_pair(values.x * scale_, values.y * scale_, DType::kBF16);
  }

  float scale_;
};

// For codes that stay in pairs of BF16. A long scale is applied as the sum of two.
template <ScaleKind kScale>
class PairScale {
 protected:
  MOEFUSE_INLINE void set(float scale) {
    high_ = narrow_pair(scale, scale, DType::kBF16);
    const float rest = scale - widen_pair(high_, DType::kBF16).x;
    low_ = narrow_pair(rest, rest, DType::kBF16);
  }

  MOEFUSE_INLINE uint32_t scaled(uint32_t values) const {
    if constexpr (kScale == ScaleKind::kShort) return multiply_pairs(values, high_);
    return multiply_add_pairs(values, high_, multiply_pairs(values, low_));
  }

  uint32_t high_;
  uint32_t low_;
};

}  // namespace moefuse::cuda
