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

constexpr std::uint32_t kEachByte = 0x01010101;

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

// Byte j of each lane becomes its byte `first + p`, where p is byte j of the pattern, or 0 where p
// is 0x80.
template <std::uint32_t kPattern>
HWY_INLINE WordVector pick_bytes(WordVector words, int first) {
#if HWY_TARGET == HWY_SCALAR
  std::uint32_t picked = 0;
  for (int j = 0; j < 4; ++j) {
    const std::uint32_t place = kPattern >> 8 * j & 0xFF;
    if (place != 0x80) picked |= (hn::GetLane(words) >> 8 * (first + place) & 0xFF) << 8 * j;
  }
  return hn::Set(Words(), picked);
#else
  alignas(64) static constexpr auto kPlaces = [] {
    std::array<std::array<std::uint32_t, kLanes>, 4> places{};
    for (std::uint32_t byte = 0; byte < 4; ++byte) {
      for (std::uint32_t lane = 0; lane < kLanes; ++lane) {
        places[byte][lane] = kPattern + (byte + lane % 4 * 4) * kEachByte;
      }
    }
    return places;
  }();
  return hn::TableLookupBytesOr0(words, hn::Load(Words(), kPlaces[first].data()));
#endif
}

HWY_INLINE IntVector unsigned_byte(WordVector words, int byte) {
  return hn::BitCast(Ints(), pick_bytes<0x80808000>(words, byte));
}

// The bits under `kMask` after a shift to the right, in each byte.
template <std::uint32_t kMask>
HWY_INLINE WordVector byte_fields(WordVector words, int shift) {
  return hn::And(hn::ShiftRightSame(words, shift), hn::Set(Words(), kMask * kEachByte));
}

// Bit i of one byte goes to the top of the low nibble of byte i, and bit 4 + i to the top of its
// high nibble. Other bits hold leftovers.
HWY_INLINE WordVector spread_bits(WordVector words, int byte) {
  const WordVector bits = hn::And(pick_bytes<0>(words, byte), hn::Set(Words(), 0x88442211));
  return hn::Add(bits, hn::Set(Words(), 0x00446677));
}

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
