// Decoders of 4-bit weights. Pair i of a word is its nibbles i and i + 4, which lie 16 bits apart.
#pragma once

#include "cuda/kernels/formats/decoder.cuh"

namespace moefuse::cuda {

// A code's fields are moved to the sign and to the foot of a BF16's exponent:
//
//   e2m1  s e e m    ->    BF16  s 0 0 0 0 0 0 e e m 0 0 0 0 0 0
//
// That BF16 is the code's value times 2^-126, subnormals included.
MOEFUSE_INLINE uint32_t tiny_e2m1_pair(const Codes& codes, uint32_t i) {
  const uint32_t nibbles = codes.words[0] >> 8 * (i / 2 % 2) & 0x000F000FU << 4 * (i % 2);
  // The product puts a copy of each nibble in both places, and the mask keeps the fields.
  return nibbles * (0x1040U >> 4 * (i % 2)) & 0x81C081C0U;
}

// The scale makes up for 2^94 of that, which leaves it room not to overflow, and the gain for the
// rest.
template <ScaleKind kScale>
class Decoder<DType::kF4E2M1x2, kScale> : PairScale<kScale> {
 public:
  static constexpr float kGain = 0x1p32F;

  MOEFUSE_INLINE void set_scale(uint32_t bits, DType dtype) {
    constexpr uint32_t kShift = 94;
    if (dtype != DType::kF8E8M0) return this->set(value_of(bits, dtype) * 0x1p94F);
    // Both exponent fields at once. From 2^34 on, and for NaN, they are infinity's.
    this->high_ = min(bits, 255 - kShift) * 0x00800080U + kShift * 0x00800080U;
    this->low_ = 0;
  }

  MOEFUSE_INLINE uint32_t pair(const Codes& codes, uint32_t i) const {
    return this->scaled(tiny_e2m1_pair(codes, i));
  }
};

// NVFP4. A code times its scale has six significant bits at most, so nothing is rounded.
template <>
class Decoder<DType::kF4E2M1x2, ScaleKind::kTwoFp8> {
 public:
  static constexpr float kGain = 0x1p8F;

  MOEFUSE_INLINE void set_scale(uint32_t bits, DType /*dtype*/) {
    const float2 scales = widen_fp8_pair(bits, 0);
    constexpr float kRaise = 0x1p118F * kWidenedFp8Gain;
    both_ = narrow_pair(scales.x * kRaise, scales.y * kRaise, DType::kBF16);
  }

  MOEFUSE_INLINE uint32_t pair(const Codes& codes, uint32_t i) const {
    return multiply_pairs(tiny_e2m1_pair(codes, i), __byte_perm(both_, 0, i < 8 ? 0x1010 : 0x3232));
  }

 private:
  uint32_t both_;
};

// In the last bits of the BF16 128, a nibble adds itself to that.
template <ScaleKind kScale>
class Decoder<DType::kI4x2, kScale> : PairScale<kScale> {
 public:
  static constexpr float kGain = 1.0F;

  MOEFUSE_INLINE void set_scale(uint32_t bits, DType dtype) { this->set(value_of(bits, dtype)); }
  MOEFUSE_INLINE void set_zero_point(uint32_t point) { offset_ = point * 0x10001U + 0xC300C300U; }

  MOEFUSE_INLINE uint32_t pair(const Codes& codes, uint32_t i) const {
    constexpr uint32_t k128 = 0x43004300U;
    constexpr uint32_t kOne = 0x3F803F80U;
    const uint32_t raised = mask_and_set(codes.words[0] >> 4 * (i % 4), 0x000F000FU, k128);
    return this->scaled(multiply_add_pairs(raised, kOne, offset_));
  }

 private:
  // Twice -(128 + the zero point).
  uint32_t offset_ = 0xC308C308U;
};

}  // namespace moefuse::cuda
