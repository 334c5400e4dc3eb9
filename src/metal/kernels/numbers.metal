// Elements to and from FP32.
namespace math = moefuse::math;

// `bfloat` itself would need Metal 3.1.
using Bf16Bits = uint16_t;

inline float load(device const float* element) { return *element; }
inline float load(device const half* element) { return float(*element); }
inline float load(device const Bf16Bits* element) {
  return math::from_bits(uint32_t(*element) << 16);
}

inline void store(device float* element, float value) { *element = value; }
inline void store(device half* element, float value) { *element = half(value); }

// To the nearest, and ties to even. Rounding could carry a NaN into the sign.
inline void store(device Bf16Bits* element, float value) {
  const uint32_t bits = math::bits_of(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  *element = Bf16Bits(is_nan ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}
