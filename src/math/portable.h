// src/math is compiled by the host compiler, by NVRTC and by Metal. The last two have no standard
// library. This header is all that differs between them.
#pragma once

#ifdef __CUDACC_RTC__
#define MOEFUSE_INLINE __device__ __forceinline__
using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned int;
using int64_t = long long;
using uint64_t = unsigned long long;
#elif defined(__METAL_VERSION__)
#include <metal_stdlib>
// Metal is C++14, in which clang takes `namespace a::b` as an extension.
#pragma clang diagnostic ignored "-Wc++17-extensions"
#define MOEFUSE_INLINE inline
#else
#include <bit>
#include <cmath>
#include <cstdint>
#define MOEFUSE_INLINE inline
#endif

// In Metal a variable outside any function needs an address space.
#ifdef __METAL_VERSION__
#define MOEFUSE_CONSTANT constant constexpr
#else
#define MOEFUSE_CONSTANT constexpr
#endif

namespace moefuse::math {

#ifdef __CUDACC_RTC__

MOEFUSE_INLINE uint32_t bits_of(float value) { return __float_as_uint(value); }
MOEFUSE_INLINE float from_bits(uint32_t bits) { return __uint_as_float(bits); }
MOEFUSE_INLINE float exp(float x) { return expf(x); }

// Two units in the last place, like `exp`. The correctly rounded forms branch, which stops a lane
// from working on several scores at once.
MOEFUSE_INLINE float sqrt(float x) {
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

// For a divisor of 1 or more. One above 2^126 gives 0.
MOEFUSE_INLINE float divide(float dividend, float divisor) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
  return dividend * inverse;
}

// 1 / (1 + exp(-x)) on the special-function unit: about 1e-6 relative, and 0 below x = -87.
MOEFUSE_INLINE float quick_sigmoid(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504F));
  return divide(1.0F, 1.0F + power);
}

#elif defined(__METAL_VERSION__)

// `precise` holds even where the shader is compiled with fast-math.
MOEFUSE_INLINE uint32_t bits_of(float value) { return as_type<uint32_t>(value); }
MOEFUSE_INLINE float from_bits(uint32_t bits) { return as_type<float>(bits); }
MOEFUSE_INLINE float exp(float x) { return metal::precise::exp(x); }
MOEFUSE_INLINE float sqrt(float x) { return metal::precise::sqrt(x); }
MOEFUSE_INLINE float divide(float dividend, float divisor) { return dividend / divisor; }

// Never makes an infinity, which fast-math rules out.
MOEFUSE_INLINE float quick_sigmoid(float x) {
  const float e = exp(x < 0.0F ? x : -x);
  return (x < 0.0F ? e : 1.0F) / (1.0F + e);
}

#else

MOEFUSE_INLINE uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
MOEFUSE_INLINE float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }
MOEFUSE_INLINE float exp(float x) { return std::exp(x); }
MOEFUSE_INLINE float sqrt(float x) { return std::sqrt(x); }
MOEFUSE_INLINE float divide(float dividend, float divisor) { return dividend / divisor; }

// 1 / (1 + exp(-x)) with no call and no branch, so that a loop over it becomes vector code: about
// 3e-7 relative, and 0 below x = -88.4.
MOEFUSE_INLINE float quick_sigmoid(float x) {
  // Adding this leaves a number's nearest integer in the low bits of the sum.
  constexpr float kAnchor = 0x1.8p23F;
  const float capped = x < -89.0F ? 89.0F : -x;
  const float t = capped < -87.0F ? -87.0F : capped;
  const float anchored = t * 1.44269504F + kAnchor;
  const float n = anchored - kAnchor;
  // exp(t) = 2^n exp(r). The first part of log(2) is short enough for an exact product.
  const float r = t - n * 0.693359375F + n * 2.12194440e-4F;
  const float tail = 1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720)));
  const float series = 1.0F + r * (1.0F + r * (0.5F + r * tail));
  return 1.0F / (1.0F + series * from_bits((bits_of(anchored) + 127) << 23));
}

#endif

}  // namespace moefuse::math
