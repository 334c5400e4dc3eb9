// Number formats on the host, one value at a time. Encoding rounds to nearest, ties to even.
#pragma once

#include "math/portable.h"

namespace moefuse::math {
namespace detail {

constexpr uint32_t kSignBit = 0x80000000U;
constexpr uint32_t kInfinityBits = 0x7F800000U;

constexpr uint32_t shift_to_nearest_even(uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

// The finite magnitudes of a format that is narrower than FP32 in both of its fields.
template <int kMantissaBits, uint32_t kBias>
struct Narrow {
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr uint32_t kSmallestNormalBits = kRebias + (1U << 23);
  static constexpr float kSubnormalStep =
      1.0F / static_cast<float>(1U << (kBias - 1 + kMantissaBits));

  static constexpr float decode(uint32_t code) {
    return code >> kMantissaBits == 0 ? static_cast<float>(code) * kSubnormalStep
                                      : std::bit_cast<float>((code << kShift) + kRebias);
  }

  // Past the format's range, the codes go on rising.
  static uint32_t encode(uint32_t magnitude) {
    if (magnitude >= kSmallestNormalBits) return shift_to_nearest_even(magnitude - kRebias, kShift);
    // In this sum the last bit is worth one step, so the addition does the rounding.
    constexpr float kAnchor = kSubnormalStep * 0x1p23F;
    return bits_of(from_bits(magnitude) + kAnchor) - bits_of(kAnchor);
  }
};

using Half = Narrow<10, 15>;
using E4M3 = Narrow<3, 7>;

}  // namespace detail

inline float bf16_to_float(uint16_t code) { return from_bits(uint32_t{code} << 16); }

inline uint16_t float_to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  const bool is_nan = (bits & ~detail::kSignBit) > detail::kInfinityBits;
  return static_cast<uint16_t>(is_nan ? 0x7FC0U : detail::shift_to_nearest_even(bits, 16));
}

inline float f16_to_float(uint16_t code) {
  const uint32_t magnitude = code & 0x7FFFU;
  const uint32_t bits = magnitude >= 0x7C00U ? detail::kInfinityBits | magnitude << 13
                                             : bits_of(detail::Half::decode(magnitude));
  return from_bits((code & 0x8000U) << 16 | bits);
}

// Overflows to infinity.
inline uint16_t float_to_f16(float value) {
  const uint32_t magnitude = bits_of(value) & ~detail::kSignBit;
  if (magnitude > detail::kInfinityBits) return 0x7E00U;
  const uint32_t code = detail::Half::encode(magnitude);
  return static_cast<uint16_t>((bits_of(value) >> 16 & 0x8000U) |
                               (code < 0x7C00U ? code : 0x7C00U));
}

// e4m3 has no infinity, and one NaN of each sign.
constexpr float e4m3_to_float(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  const uint32_t bits =
      magnitude == 0x7FU ? 0x7FC00000U : std::bit_cast<uint32_t>(detail::E4M3::decode(magnitude));
  return std::bit_cast<float>((code & 0x80U) << 24 | bits);
}

// Saturates at 448, as the GPU's conversion does.
inline uint8_t float_to_e4m3(float value) {
  const uint32_t magnitude = bits_of(value) & ~detail::kSignBit;
  if (magnitude > detail::kInfinityBits) return 0x7FU;
  const uint32_t code = detail::E4M3::encode(magnitude);
  return static_cast<uint8_t>((bits_of(value) >> 24 & 0x80U) | (code < 0x7EU ? code : 0x7EU));
}

// An FP32 exponent alone, but that 0 is the subnormal 2^-127 and 255 is NaN.
constexpr float e8m0_to_float(uint8_t code) {
  return std::bit_cast<float>(uint32_t{code} << 23 | (code == 0 || code == 0xFF ? 0x400000U : 0));
}

}  // namespace moefuse::math
