// Operations on vectors whose lanes each hold four bytes of one row of weights.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_BYTES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_BYTES_INL_H
#undef MOEFUSE_CPU_BYTES_INL_H
#else
#define MOEFUSE_CPU_BYTES_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

// `kLanes` rows, from the same place in each.
struct ByteRows {
  const std::uint8_t* first;
  std::int64_t stride;
};

using Quad = std::array<WordVector, 4>;
using ByteTable = std::array<std::uint8_t, 16>;

HWY_INLINE std::uint32_t load_word(const void* bytes) {
  std::uint32_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

HWY_INLINE IntVector signed_byte(WordVector words, int byte) {
  return hn::ShiftRight<24>(hn::BitCast(Ints(), hn::ShiftLeftSame(words, 24 - 8 * byte)));
}

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE Quad load_quad(ByteRows rows, int offset) {
  Quad quad;
  for (int i = 0; i < 4; ++i) quad[i] = hn::Set(Words(), load_word(rows.first + offset + 4 * i));
  return quad;
}

HWY_INLINE WordVector look_up(const ByteTable& table, WordVector indices) {
  auto bytes = std::bit_cast<std::array<std::uint8_t, 4>>(hn::GetLane(indices));
  for (std::uint8_t& byte : bytes) byte = table[byte];
  return hn::Set(Words(), load_word(bytes.data()));
}

#else

// 16 bytes from every fourth row.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_spaced(Tag tag, const std::uint8_t* first, std::int64_t stride) {
  constexpr std::int64_t kRows = hn::MaxLanes(Tag());
  if constexpr (kRows == 4) {
    return hn::BitCast(tag, hn::LoadU(hn::Repartition<std::uint8_t, Tag>(), first));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_spaced(half, first + kRows / 2 * stride, stride),
                       load_spaced(half, first, stride));
  }
}

// The 16 bytes at `offset` in each row. Lane r of vector i gets word i of row r.
HWY_INLINE Quad load_quad(ByteRows rows, int offset) {
  const Words words;
  const hn::Repartition<std::uint64_t, Words> pairs;
  Quad in;
#pragma GCC unroll 4
  for (int r = 0; r < 4; ++r) {
    in[r] = load_spaced(words, rows.first + r * rows.stride + offset, rows.stride);
  }
  const auto low_01 = hn::BitCast(pairs, hn::InterleaveLower(words, in[0], in[1]));
  const auto low_23 = hn::BitCast(pairs, hn::InterleaveLower(words, in[2], in[3]));
  const auto high_01 = hn::BitCast(pairs, hn::InterleaveUpper(words, in[0], in[1]));
  const auto high_23 = hn::BitCast(pairs, hn::InterleaveUpper(words, in[2], in[3]));
  return {hn::BitCast(words, hn::InterleaveLower(pairs, low_01, low_23)),
          hn::BitCast(words, hn::InterleaveUpper(pairs, low_01, low_23)),
          hn::BitCast(words, hn::InterleaveLower(pairs, high_01, high_23)),
          hn::BitCast(words, hn::InterleaveUpper(pairs, high_01, high_23))};
}

// Replaces each byte, from 0 to 15, by that entry of the table.
HWY_INLINE WordVector look_up(const ByteTable& table, WordVector indices) {
  const hn::Repartition<std::uint8_t, Words> bytes;
  return hn::BitCast(Words(), hn::TableLookupBytes(hn::LoadDup128(bytes, table.data()),
                                                   hn::BitCast(bytes, indices)));
}

#endif

// In place of a largest code: codes are from -128 to 127.
constexpr int kSignedCodes = 128;

// `add_products` adds each lane's four codes times four inputs, which are from -127 to 127, to a
// `Partial` sum. That is exact for `words_in_partial` calls. Highway has no operation for this.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

using Partial = hn::Repartition<std::int16_t, Words>;

constexpr int words_in_partial(int largest_code) { return INT16_MAX / (2 * largest_code * 127); }

// x86 multiplies unsigned bytes by signed ones, and adds neighbours into 16 bits.
template <int kLargestCode>
HWY_INLINE hn::Vec<Partial> pair_products(WordVector codes, WordVector inputs) {
#if HWY_TARGET == HWY_AVX2
  if constexpr (kLargestCode == kSignedCodes) {
    return {
        _mm256_maddubs_epi16(_mm256_abs_epi8(codes.raw), _mm256_sign_epi8(inputs.raw, codes.raw))};
  }
  return {_mm256_maddubs_epi16(codes.raw, inputs.raw)};
#else
  if constexpr (kLargestCode == kSignedCodes) {
    const __m512i flipped = _mm512_mask_sub_epi8(inputs.raw, _mm512_movepi8_mask(codes.raw),
                                                 _mm512_setzero_si512(), inputs.raw);
    return {_mm512_maddubs_epi16(_mm512_abs_epi8(codes.raw), flipped)};
  }
  return {_mm512_maddubs_epi16(codes.raw, inputs.raw)};
#endif
}

HWY_INLINE IntVector widen(hn::Vec<Partial> pairs) {
#if HWY_TARGET == HWY_AVX2
  return {_mm256_madd_epi16(pairs.raw, _mm256_set1_epi16(1))};
#else
  return {_mm512_madd_epi16(pairs.raw, _mm512_set1_epi16(1))};
#endif
}

template <int kLargestCode>
HWY_INLINE hn::Vec<Partial> add_products(hn::Vec<Partial> sums, WordVector codes,
                                         WordVector inputs) {
  return hn::Add(sums, pair_products<kLargestCode>(codes, inputs));
}

// Left to itself, GCC makes all of a tile's products before it adds any, and runs out of registers.
template <typename Sums>
HWY_INLINE void keep_in_order(Sums& sums) {
  asm volatile("" : "+v"(sums.raw));
}

#else

using Partial = Ints;

constexpr int words_in_partial(int /*largest_code*/) { return 8; }

HWY_INLINE IntVector widen(IntVector sums) { return sums; }

template <int kLargestCode>
HWY_INLINE IntVector add_products(IntVector sums, WordVector codes, WordVector inputs) {
#if HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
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

template <typename Sums>
HWY_INLINE void keep_in_order(Sums& /*sums*/) {}

#endif

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
