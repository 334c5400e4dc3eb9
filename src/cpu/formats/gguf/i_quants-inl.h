// GGUF's formats whose weights come from a code book, four or eight at a time, with signs apart.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_I_QUANTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_I_QUANTS_INL_H
#undef MOEFUSE_CPU_I_QUANTS_INL_H
#else
#define MOEFUSE_CPU_I_QUANTS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>

#include "cpu/formats/gguf/books-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

// Bytes 2 * `pair` and the next, as two indices.
HWY_INLINE WordVector index_pair(WordVector bytes, int pair) {
  return pick_bytes<0x80018000>(bytes, 2 * pair);
}

// The same below `kBits` more bits each, which are fields 2 * `field_pair` and the next of `high`,
// a single byte.
template <int kBits>
HWY_INLINE WordVector index_pair(WordVector bytes, int pair, IntVector high, int field_pair) {
  const WordVector twice = hn::BitCast(Words(), hn::Or(high, hn::ShiftLeft<16 - kBits>(high)));
  const WordVector moved = hn::ShiftLeftSame(twice, 8 - 2 * kBits * field_pair);
  return hn::Or(index_pair(bytes, pair),
                hn::And(moved, hn::Set(Words(), ((1U << kBits) - 1) * 0x01000100)));
}

// Each byte has seven signs. The eighth makes the number of negative weights even.
HWY_INLINE WordVector with_eighth_signs(WordVector sevens) {
  alignas(16) static constexpr ByteTable kParity = {0,   128, 128, 0,   128, 0,   0,   128,
                                                    128, 0,   0,   128, 0,   128, 128, 0};
  const WordVector folded = hn::Xor(sevens, hn::ShiftRight<4>(sevens));
  return hn::Or(sevens, look_up(kParity, byte_fields<15>(folded, 0)));
}

// From four fields of seven bits.
HWY_INLINE WordVector signs_from_28_bits(WordVector fields) {
  const auto under = [](WordVector words, std::uint32_t mask)
                         MOEFUSE_LAMBDA { return hn::And(words, hn::Set(Words(), mask)); };
  const WordVector pairs =
      hn::Or(under(fields, 0x3FFF), under(hn::ShiftLeft<2>(fields), 0x3FFF0000));
  return with_eighth_signs(hn::Add(pairs, under(pairs, 0x3F803F80)));
}

// A scale of s stands for 2s + 1.
HWY_INLINE WordVector odd_scales(WordVector scales) {
  return hn::Or(hn::Add(scales, scales), hn::Set(Words(), kEachByte));
}

HWY_INLINE Vector times_odd(Vector unit, WordVector scale) {
  return times(unit, hn::BitCast(Ints(), hn::Or(hn::Add(scale, scale), hn::Set(Words(), 1))));
}

template <const auto& kBook, int kDivisor, int kParts>
struct IQuant {
  using Book = BookReader<kBook>;
  // Only IQ2's long steps gain enough from the exact bound to have loops of their own.
  using Decoded = Run<Book::kZero, Book::kZero == 64 ? Book::kLargest : Book::kZero, kParts, false>;

  HWY_INLINE static Vector unit_of(ByteRows rows) {
    return hn::Mul(first_f16(rows), hn::Set(Floats(), static_cast<float>(Book::kUnit) / kDivisor));
  }

  // Each word of `fields` has a run's signs, and its scale in the top four bits.
  HWY_INLINE static void read_with_fields(ByteRows rows, const typename Book::Indices& indices,
                                          const EightWords& fields, auto& use) {
    const Vector unit = unit_of(rows);
    Book::read(
        indices, [&](int n) MOEFUSE_LAMBDA { return signs_from_28_bits(fields[n]); },
        [&](int n, const auto& codes) MOEFUSE_LAMBDA {
          use(Decoded{{times_odd(unit, hn::ShiftRight<28>(fields[n]))}}, codes);
        });
  }

  // The last two words of `tail` have a byte for each run, with a scale for each half.
  HWY_INLINE static void read_in_halves(ByteRows rows, const typename Book::Indices& indices,
                                        const EightWords& signs, const Quad& tail, auto& use) {
    const Vector unit = unit_of(rows);
    Quad scales;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const WordVector two = index_pair(tail[2 + i / 2], i % 2);
      scales[i] = odd_scales(byte_fields<15>(hn::Or(two, hn::ShiftLeft<4>(two)), 0));
    }
    Book::read(
        indices, [&](int n) MOEFUSE_LAMBDA { return signs[n]; },
        [&](int n, const auto& codes) MOEFUSE_LAMBDA {
          use(Decoded{PartScales<2>::of_halves(unit, scales[n / 2], n % 2)}, codes);
        });
  }
};

template <>
struct Gguf<DType::kGgufIQ2_XXS> : IQuant<kIq2XxsBook, 8, 1> {
  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    Book::Indices indices;
    EightWords fields;
    for (int pair = 0; pair < 4; ++pair) {
      const Quad quad = load_quad(rows, 2 + 16 * pair);
      for (int i = 0; i < 4; ++i) indices[4 * pair + i] = index_pair(quad[i / 2 * 2], i % 2);
      fields[2 * pair] = quad[1];
      fields[2 * pair + 1] = quad[3];
    }
    read_with_fields(rows, indices, fields, use);
  }
};

template <>
struct Gguf<DType::kGgufIQ2_XS> : IQuant<kIq2XsBook, 8, 2> {
  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    Book::Indices indices;
    EightWords signs;
    for (int pair = 0; pair < 4; ++pair) {
      const Quad quad = load_quad(rows, 2 + 16 * pair);
      for (int i = 0; i < 4; ++i) {
        indices[4 * pair + i] = hn::And(quad[i], hn::Set(Words(), 0x01FF01FF));
      }
      for (int i = 0; i < 2; ++i) {
        const WordVector tops = hn::Or(pick_bytes<0x80800301>(quad[2 * i], 0),
                                       pick_bytes<0x03018080>(quad[2 * i + 1], 0));
        signs[2 * pair + i] = with_eighth_signs(byte_fields<127>(tops, 1));
      }
    }
    read_in_halves(rows, indices, signs, load_quad(rows, 58), use);
  }
};

template <>
struct Gguf<DType::kGgufIQ2_S> : IQuant<kIq2SBook, 8, 2> {
  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const EightWords low = load_32_bytes(rows, 2);
    const Quad tail = load_quad(rows, 66);
    Book::Indices indices;
    for (int n = 0; n < 8; ++n) {
      const IntVector high = unsigned_byte(tail[n / 4], n % 4);
      for (int i = 0; i < 2; ++i) indices[2 * n + i] = index_pair<2>(low[n], i, high, i);
    }
    read_in_halves(rows, indices, load_32_bytes(rows, 34), tail, use);
  }
};

template <>
struct Gguf<DType::kGgufIQ3_XXS> : IQuant<kIq3XxsBook, 4, 1> {
  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    Book::Indices indices;
    for (int pair = 0; pair < 4; ++pair) {
      const Quad quad = load_quad(rows, 2 + 16 * pair);
      for (int i = 0; i < 8; ++i) indices[8 * pair + i] = index_pair(quad[i / 2], i % 2);
    }
    read_with_fields(rows, indices, load_32_bytes(rows, 66), use);
  }
};

template <>
struct Gguf<DType::kGgufIQ3_S> : IQuant<kIq3SBook, 1, 1> {
  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad high = load_quad(rows, 66);
    Book::Indices indices;
    for (int pair = 0; pair < 4; ++pair) {
      const Quad low = load_quad(rows, 2 + 16 * pair);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        indices[8 * pair + i] = index_pair<1>(
            low[i / 2], i % 2, unsigned_byte(high[pair / 2], pair % 2 * 2 + i / 4), i % 4);
      }
    }
    const EightWords signs = load_32_bytes(rows, 74);
    const Vector unit = unit_of(rows);
    WordVector scales = load_quad(rows, 94)[3];
    Book::read(
        indices, [&](int n) MOEFUSE_LAMBDA { return signs[n]; },
        [&](int /*n*/, const auto& codes) MOEFUSE_LAMBDA {
          use(Decoded{{times_odd(unit, hn::And(scales, hn::Set(Words(), 15)))}}, codes);
          scales = hn::ShiftRight<4>(scales);
        });
  }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
