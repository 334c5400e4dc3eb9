// GGUF's formats whose blocks are eight runs of plain fields, with small integers for scales.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_K_QUANTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_K_QUANTS_INL_H
#undef MOEFUSE_CPU_K_QUANTS_INL_H
#else
#define MOEFUSE_CPU_K_QUANTS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>

#include "cpu/formats/gguf/run-inl.h"
#include "cpu/formats/gguf/small_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

// `low`, with the bits under `kMask` of `high` after a shift to the right, or for a negative
// `shift` to the left.
template <std::uint32_t kMask>
HWY_INLINE WordVector with_high_bits(WordVector low, WordVector high, int shift) {
  return hn::Or(low, shift < 0 ? byte_fields<kMask>(hn::ShiftLeftSame(high, -shift), 0)
                               : byte_fields<kMask>(high, shift));
}

template <>
struct Gguf<DType::kGgufQ2_K> {
  using Decoded = OffsetRun<2, 2>;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad head = load_quad(rows, 0);
    const WordVector units = load_quad(rows, 68)[3];
    const Vector scale_unit = low_f16(units);
    const Vector offset_unit = high_f16(units);
    for (int half = 0; half < 2; ++half) {
      const EightWords packed = load_32_bytes(rows, 16 + 32 * half);
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) {
        const WordVector scales = byte_fields<15>(head[2 * half + n / 2], 0);
        const WordVector offsets = byte_fields<15>(head[2 * half + n / 2], 4);
        use(Decoded{PartScales<2>::of_halves(scale_unit, scales, n % 2),
                    {times(offset_unit, unsigned_byte(offsets, n % 2 * 2)),
                     times(offset_unit, unsigned_byte(offsets, n % 2 * 2 + 1))}},
            [&](int i) MOEFUSE_LAMBDA { return byte_fields<3>(packed[i], 2 * n); });
      }
    }
  }
};

template <>
struct Gguf<DType::kGgufQ3_K> {
  using Decoded = CentredRun<4, 2>;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad tail = load_quad(rows, 92);
    const Vector unit = high_f16(load_quad(rows, 94)[3]);
    const EightWords high = load_32_bytes(rows, 0);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const EightWords low = load_32_bytes(rows, 32 + 32 * half);
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) {
        const WordVector scales = less_32(with_high_bits<48>(
            byte_fields<15>(tail[1 + n / 2], 4 * half), tail[3], 4 * half + n / 2 * 2 - 4));
        use(Decoded{PartScales<2>::of_halves(unit, scales, n % 2)}, [&](int i) MOEFUSE_LAMBDA {
          return with_high_bits<4>(byte_fields<3>(low[i], 2 * n), high[i], 4 * half + n - 2);
        });
      }
    }
  }
};

template <int kBits>
struct KQuant {
  using Decoded = OffsetRun<kBits>;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad head = load_quad(rows, 0);
    const Vector scale_unit = low_f16(head[0]);
    const Vector offset_unit = high_f16(head[0]);
    // Six bits for each run, four runs to a word.
    const std::array scales = {byte_fields<63>(head[1], 0),
                               with_high_bits<48>(byte_fields<15>(head[3], 0), head[1], 2)};
    const std::array offsets = {byte_fields<63>(head[2], 0),
                                with_high_bits<48>(byte_fields<15>(head[3], 4), head[2], 2)};
    const EightWords high = load_32_bytes(rows, 16);
#pragma GCC unroll 4
    for (int pair = 0; pair < 4; ++pair) {
      const EightWords low = load_32_bytes(rows, 32 * kBits - 112 + 32 * pair);
#pragma GCC unroll 2
      for (int n = 2 * pair; n < 2 * pair + 2; ++n) {
        use(Decoded{{times(scale_unit, unsigned_byte(scales[n / 4], n % 4))},
                    {times(offset_unit, unsigned_byte(offsets[n / 4], n % 4))}},
            [&](int i) MOEFUSE_LAMBDA {
              const WordVector four = byte_fields<15>(low[i], n % 2 * 4);
              return kBits == 4 ? four : with_high_bits<16>(four, high[i], n - 4);
            });
      }
    }
  }
};

template <>
struct Gguf<DType::kGgufQ4_K> : KQuant<4> {};
template <>
struct Gguf<DType::kGgufQ5_K> : KQuant<5> {};

template <>
struct Gguf<DType::kGgufQ6_K> {
  using Decoded = CentredRun<32, 2>;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad scales = load_quad(rows, 192);
    const Vector unit = high_f16(load_quad(rows, 194)[3]);
    for (int half = 0; half < 2; ++half) {
      const std::array low = {load_32_bytes(rows, 64 * half), load_32_bytes(rows, 64 * half + 32)};
      const EightWords high = load_32_bytes(rows, 128 + 32 * half);
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) {
        use(Decoded{PartScales<2>::of_halves(unit, scales[2 * half + n / 2], n % 2)},
            [&](int i) MOEFUSE_LAMBDA {
              return with_high_bits<48>(byte_fields<15>(low[n % 2][i], n / 2 * 4), high[i],
                                        2 * n - 4);
            });
      }
    }
  }
};

template <>
struct Gguf<DType::kGgufIQ4_XS> {
  using Decoded = Iq4Run;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad head = load_quad(rows, 0);
    const Vector unit = low_f16(head[0]);
    WordVector high = hn::ShiftRight<12>(head[0]);
    WordVector low = head[1];
    for (int n = 0; n < 8; ++n, high = hn::ShiftRight<2>(high), low = hn::ShiftRight<4>(low)) {
      const WordVector six_bits =
          hn::Or(hn::And(low, hn::Set(Words(), 15)), hn::And(high, hn::Set(Words(), 48)));
      const Quad packed = load_quad(rows, 8 + 16 * n);
      use(Decoded{{times(unit, hn::Sub(hn::BitCast(Ints(), six_bits), hn::Set(Ints(), 32)))}},
          [&](int i) MOEFUSE_LAMBDA { return look_up(kIq4Codes, nibbles(packed, i)); });
    }
  }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
