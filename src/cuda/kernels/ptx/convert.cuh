// Conversions between number formats, and arithmetic on packed pairs.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"

namespace moefuse::cuda {

MOEFUSE_INLINE float widen(uint16_t bits, DType dtype) {
  if (dtype == DType::kBF16) return __uint_as_float(static_cast<uint32_t>(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

MOEFUSE_INLINE float2 widen_pair(uint32_t pair, DType dtype) {
  if (dtype == DType::kBF16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
  }
  return {widen(pair & 0xFFFFU, dtype), widen(pair >> 16, dtype)};
}

// All narrowing rounds to nearest even, with the first value in the low bits.
MOEFUSE_INLINE uint32_t narrow_pair(float first, float second, DType dtype) {
  uint32_t pair;
  if (dtype == DType::kBF16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

MOEFUSE_INLINE uint32_t narrow_to_fp8(float first, float second, float third, float fourth) {
  uint32_t packed;
  asm("{ .reg .b16 low, high;"
      "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(packed)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return packed;
}

// What the results of `widen_fp8_pair` must be multiplied by.
constexpr bool kConvertsFp8 = __CUDA_ARCH__ >= 890;
constexpr float kWidenedFp8Gain = kConvertsFp8 ? 1.0F : 256.0F;

MOEFUSE_INLINE float2 widen_fp8_pair(uint32_t four, int pair) {
  if constexpr (!kConvertsFp8) {
    // A code's fields, moved into an F16's, stand for 1/256 of its value, subnormals included.
    const uint32_t raised = __byte_perm(four, 0, pair == 0 ? 0x1404 : 0x3424);
    const uint32_t moved = raised >> 1 | (raised & 0x80008000U);
    // Bit 14 is a copy of the sign. It must be clear but for NaN, which alone carries into it.
    return widen_pair(moved ^ ((moved + 0x00800080U) & 0x40004000U), DType::kF16);
  }
  uint16_t codes[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(codes[0]), "=h"(codes[1]) : "r"(four));
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes[pair]));
  return widen_pair(halves, DType::kF16);
}

// `(value & mask) | bits`. The compiler makes two instructions of that if both are constants.
MOEFUSE_INLINE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// `__byte_perm` for selectors below 8, which spares the mask that it would apply.
MOEFUSE_INLINE uint32_t look_up_bytes(uint2 table, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(table.x), "r"(table.y), "r"(selectors));
  return bytes;
}

// `value + sign * byte`, for byte number `index` of `bytes`. It is one instruction, and the
// compiler cannot give each byte a register of its own ahead of a loop.
MOEFUSE_INLINE uint32_t add_byte(uint32_t value, uint32_t bytes, int index, int sign = 1) {
  uint32_t sum;
  asm("dp4a.u32.s32 %0, %1, %2, %3;"
      : "=r"(sum)
      : "r"(bytes), "r"((sign & 0xFFU) << 8 * index), "r"(value));
  return sum;
}

// Pairs of BF16 values. Each rounds once, and keeps subnormals.
MOEFUSE_INLINE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t sum;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

MOEFUSE_INLINE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  // Adding -0 changes no value.
  if constexpr (!kIsHopper) return multiply_add_pairs(a, b, 0x80008000U);
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// For a value that is converted much later. In assembly, or the compiler repacks a narrow one as
// soon as it can, and waits for it there. e4m3 values come two at a time.
MOEFUSE_INLINE uint32_t load_global_bits(const char* address, DType dtype) {
  uint32_t bits;
  if (dtype == DType::kF32) {
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(bits) : "l"(address));
  } else if (dtype == DType::kF8E8M0 || dtype == DType::kU8) {
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(bits) : "l"(address));
  } else {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  }
  return bits;
}

}  // namespace moefuse::cuda
