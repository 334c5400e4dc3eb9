// Exact sums of products of bytes, for which Highway has no operation. `add_products` adds each
// lane's four codes times four inputs, which are from -127 to 127, to a `Partial` sum.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_PRODUCTS_INL_H
#undef MOEFUSE_CPU_PRODUCTS_INL_H
#else
#define MOEFUSE_CPU_PRODUCTS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>

#include "cpu/simd/bytes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

// In place of a largest weight: codes are signed bytes, of any value or without -128.
constexpr int kSignedCodes = 128;
constexpr int kNegatableCodes = 127;

#if HWY_ARCH_X86 && (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)

// Without VNNI, x86 multiplies unsigned bytes by signed ones and adds neighbours into 16 bits. So a
// lane has two sums, which may wrap around as long as they end in range.
using Partial = hn::Repartition<std::int16_t, Words>;
constexpr bool kHasShortPartials = true;

constexpr int words_in_partial(int largest_weight) {
  return INT16_MAX / (2 * largest_weight * 127);
}

// One lane of a `Partial`, from the sums for a word's first two bytes and for its last two.
constexpr std::uint32_t partial_word(int first, int last) {
  return static_cast<std::uint16_t>(first) | static_cast<std::uint32_t>(last) << 16;
}

// Negates the bytes whose twins in `signs` are negative. Those beside a 0 may become 0.
HWY_INLINE WordVector with_signs(WordVector bytes, WordVector signs) {
#if HWY_TARGET == HWY_AVX2
  return {_mm256_sign_epi8(bytes.raw, signs.raw)};
#else
  return {_mm512_mask_sub_epi8(bytes.raw, _mm512_movepi8_mask(signs.raw), _mm512_setzero_si512(),
                               bytes.raw)};
#endif
}

template <bool kIsSigned>
HWY_INLINE hn::Vec<Partial> add_products(hn::Vec<Partial> sums, WordVector codes,
                                         WordVector inputs) {
  if constexpr (kIsSigned) {
    inputs = with_signs(inputs, codes);
    codes =
        hn::BitCast(Words(), hn::Abs(hn::BitCast(hn::Repartition<std::int8_t, Words>(), codes)));
  }
#if HWY_TARGET == HWY_AVX2
  return hn::Add(sums, hn::Vec<Partial>{_mm256_maddubs_epi16(codes.raw, inputs.raw)});
#else
  return hn::Add(sums, hn::Vec<Partial>{_mm512_maddubs_epi16(codes.raw, inputs.raw)});
#endif
}

// Each lane's two sums, times their factors and added.
HWY_INLINE IntVector widen(hn::Vec<Partial> pairs, hn::Vec<Partial> factors) {
#if HWY_TARGET == HWY_AVX2
  return {_mm256_madd_epi16(pairs.raw, factors.raw)};
#else
  return {_mm512_madd_epi16(pairs.raw, factors.raw)};
#endif
}

#else

using Partial = Ints;
constexpr bool kHasShortPartials = false;

constexpr int words_in_partial(int /*largest_weight*/) { return 8; }

constexpr std::uint32_t partial_word(int first, int last) { return first + last; }

// Codes that are not signed are below 128, except with VNNI.
template <bool kIsSigned>
HWY_INLINE IntVector add_products(IntVector sums, WordVector codes, WordVector inputs) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  // Highway 1.0 checks that the CPU has this instruction, but does not let the compiler use it.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(codes.raw), "v"(inputs.raw));
  return sums;
#elif HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  const int8x16_t a = vreinterpretq_s8_u32(codes.raw);
  const int8x16_t b = vreinterpretq_s8_u32(inputs.raw);
#ifdef __ARM_FEATURE_DOTPROD
  return IntVector(vdotq_s32(sums.raw, a, b));
#else
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
  return IntVector(vpadalq_s16(sums.raw, vpaddq_s16(low, vmull_high_s8(a, b))));
#endif
#else
  for (int byte = 0; byte < 4; ++byte) {
    sums = hn::Add(sums, hn::Mul(signed_byte(codes, byte), signed_byte(inputs, byte)));
  }
  return sums;
#endif
}

#endif

// What a signed byte has to have added to it to be a code.
constexpr int kZeroOfBytes = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL ? 128 : 0;

// Left to itself, GCC makes all of a tile's products before it adds any, and runs out of registers.
template <typename Sums>
HWY_INLINE Sums in_order(Sums sums) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  auto raw = sums.raw;
  asm volatile("" : "+v"(raw));
  return {raw};
#else
  return sums;
#endif
}

HWY_INLINE Vector times(Vector unit, IntVector factor) {
  return hn::Mul(unit, hn::ConvertTo(Floats(), factor));
}

// `PartScales` multiplies a run's partial sums by one scale, or by one for each half, into a
// `Total`.
#if HWY_ARCH_X86 && (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)

using Total = IntVector;

template <int kParts>
struct PartScales {
  Vector unit;

  HWY_INLINE Total start(hn::Vec<Partial> sums, int /*part*/) const {
    return widen(sums, hn::Set(Partial(), 1));
  }
  HWY_INLINE Total add(Total total, hn::Vec<Partial> sums, int part) const {
    return hn::Add(total, start(sums, part));
  }
  HWY_INLINE Vector finish(Total total) const { return times(unit, total); }
  HWY_INLINE Vector finish_less(Total total, Vector offset) const {
    return hn::MulSub(hn::ConvertTo(Floats(), total), unit, offset);
  }
};

// Widening multiplies anyway, so a half's integer factor costs nothing there.
template <>
struct PartScales<2> {
  Vector unit;
  std::array<hn::Vec<Partial>, 2> factors;

  // Signed bytes 2 * `pair` and the next are the factors.
  HWY_INLINE static PartScales of_halves(Vector unit, WordVector bytes, int pair) {
    const auto factor = [&](int byte) MOEFUSE_LAMBDA {
      return hn::ShiftRight<8>(hn::BitCast(Partial(), pick_bytes<0>(bytes, byte)));
    };
    return {unit, {factor(2 * pair), factor(2 * pair + 1)}};
  }
  HWY_INLINE Total start(hn::Vec<Partial> sums, int part) const {
    return widen(sums, factors[part]);
  }
  HWY_INLINE Total add(Total total, hn::Vec<Partial> sums, int part) const {
    return hn::Add(total, start(sums, part));
  }
  HWY_INLINE Vector finish(Total total) const { return times(unit, total); }
  HWY_INLINE Vector finish_less(Total total, Vector offset) const {
    return hn::MulSub(hn::ConvertTo(Floats(), total), unit, offset);
  }
};

#else

using Total = Vector;

template <int kParts>
struct PartScales {
  std::array<Vector, kParts> scales;

  HWY_INLINE static PartScales of_halves(Vector unit, WordVector bytes, int pair) {
    return {times(unit, signed_byte(bytes, 2 * pair)),
            times(unit, signed_byte(bytes, 2 * pair + 1))};
  }
  HWY_INLINE Total start(IntVector sums, int part) const { return times(scales[part], sums); }
  HWY_INLINE Total add(Total total, IntVector sums, int part) const {
    return hn::MulAdd(hn::ConvertTo(Floats(), sums), scales[part], total);
  }
  HWY_INLINE Vector finish(Total total) const { return total; }
};

#endif

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
