// GGUF's block formats, whose layouts are in docs/numerics.md. `Gguf<code>::decode(rows, use)`
// reads one block from each of `kLanes` rows, a row to a lane, and calls `use(run, column)` for
// each run of weights in it, from left to right. It reads no byte outside those blocks.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_GGUF_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_GGUF_INL_H
#undef MOEFUSE_CPU_GGUF_INL_H
#else
#define MOEFUSE_CPU_GGUF_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>

#include "cpu/simd/bytes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

// Weights that are each `scale * code - offset`. Signed codes have no offset.
template <int kSize, int kLargest>
struct Run {
  static constexpr int kColumns = kSize;
  static constexpr int kLargestCode = kLargest;

  std::array<WordVector, kColumns / 4> codes;
  Vector scale;
  Vector offset;
};

// The bits under `kMask` after a shift to the right, in each byte.
template <std::uint32_t kMask>
HWY_INLINE WordVector byte_fields(WordVector words, int shift) {
  return hn::And(hn::ShiftRightSame(words, shift), hn::Set(Words(), kMask * 0x01010101U));
}

HWY_INLINE Vector low_f16(WordVector words) {
  return widen_f16(hn::TruncateTo(LanesOf<std::uint16_t>(), words));
}

HWY_INLINE Vector high_f16(WordVector words) { return low_f16(hn::ShiftRight<16>(words)); }

HWY_INLINE Vector unsigned_byte(WordVector words, int byte) {
  const WordVector value = hn::And(hn::ShiftRightSame(words, 8 * byte), hn::Set(Words(), 0xFF));
  return hn::ConvertTo(Floats(), hn::BitCast(Ints(), value));
}

HWY_INLINE std::array<WordVector, 8> join(const Quad& a, const Quad& b) {
  return {a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
}

HWY_INLINE Quad nibbles(const Quad& quad, int shift) {
  return {byte_fields<15>(quad[0], shift), byte_fields<15>(quad[1], shift),
          byte_fields<15>(quad[2], shift), byte_fields<15>(quad[3], shift)};
}

// Puts the field of `high` at `shift` above each nibble.
template <std::uint32_t kMask>
HWY_INLINE Quad with_high_bits(Quad codes, const Quad& high, int shift) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const WordVector moved =
        shift < 4 ? hn::ShiftLeftSame(high[i], 4 - shift) : hn::ShiftRightSame(high[i], shift - 4);
    codes[i] = hn::Or(codes[i], byte_fields<kMask << 4>(moved, 0));
  }
  return codes;
}

template <DType kCode>
struct Gguf;

template <>
struct Gguf<DType::kGgufQ8_0> {
  static constexpr int kColumns = 32;
  static constexpr int kBytes = 34;
  using Decoded = Run<32, kSignedCodes>;

  template <typename Use>
  HWY_INLINE static void decode(ByteRows rows, Use& use) {
    const Vector scale = low_f16(load_quad(rows, 0)[0]);
    use(Decoded{join(load_quad(rows, 2), load_quad(rows, 18)), scale, hn::Zero(Floats())}, 0);
  }
};

template <>
struct Gguf<DType::kGgufQ4_0> {
  static constexpr int kColumns = 32;
  static constexpr int kBytes = 18;
  using Decoded = Run<32, 15>;

  template <typename Use>
  HWY_INLINE static void decode(ByteRows rows, Use& use) {
    const Vector scale = low_f16(load_quad(rows, 0)[0]);
    const Quad packed = load_quad(rows, 2);
    use(Decoded{join(nibbles(packed, 0), nibbles(packed, 4)), scale,
                hn::Mul(scale, hn::Set(Floats(), 8.0F))},
        0);
  }
};

template <>
struct Gguf<DType::kGgufMxfp4> {
  static constexpr int kColumns = 32;
  static constexpr int kBytes = 17;
  using Decoded = Run<32, 24>;
  // Twice each e2m1 value, plus 12.
  alignas(16) static constexpr ByteTable kCodes = {12, 13, 14, 15, 16, 18, 20, 24,
                                                   12, 11, 10, 9,  8,  6,  4,  0};

  template <typename Use>
  HWY_INLINE static void decode(ByteRows rows, Use& use) {
    const Vector scale = half_scale(load_quad(rows, 0)[0]);
    const Quad packed = load_quad(rows, 1);
    Decoded run{join(nibbles(packed, 0), nibbles(packed, 4)), scale,
                hn::Mul(scale, hn::Set(Floats(), 12.0F))};
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) run.codes[i] = look_up(kCodes, run.codes[i]);
    use(run, 0);
  }

  // 2^(byte - 128) for each lane's first byte. Bytes 0 and 1 give subnormals.
  HWY_INLINE static Vector half_scale(WordVector words) {
    const IntVector byte = hn::BitCast(Ints(), hn::And(words, hn::Set(Words(), 0xFF)));
    const IntVector normal = hn::ShiftLeft<23>(hn::Sub(byte, hn::Set(Ints(), 1)));
    const IntVector subnormal = hn::ShiftLeft<21>(hn::Add(byte, hn::Set(Ints(), 1)));
    return hn::BitCast(Floats(), hn::Max(normal, subnormal));
  }
};

template <int kBits>
struct KQuant {
  static constexpr int kColumns = 256;
  static constexpr int kBytes = 16 + 32 * kBits;
  using Decoded = Run<32, (1 << kBits) - 1>;

  template <typename Use>
  HWY_INLINE static void decode(ByteRows rows, Use& use) {
    const Quad head = load_quad(rows, 0);
    const Vector scale_unit = low_f16(head[0]);
    const Vector offset_unit = high_f16(head[0]);
    // Six bits for each run, four runs to a word.
    const std::array scales = {byte_fields<63>(head[1], 0),
                               hn::Or(byte_fields<15>(head[3], 0), byte_fields<48>(head[1], 2))};
    const std::array offsets = {byte_fields<63>(head[2], 0),
                                hn::Or(byte_fields<15>(head[3], 4), byte_fields<48>(head[2], 2))};
#pragma GCC unroll 4
    for (int pair = 0; pair < 4; ++pair) {
      const Quad left = load_quad(rows, kBytes - 128 + 32 * pair);
      const Quad right = load_quad(rows, kBytes - 112 + 32 * pair);
#pragma GCC unroll 2
      for (int n = 2 * pair; n < 2 * pair + 2; ++n) {
        Quad first = nibbles(left, n % 2 * 4);
        Quad second = nibbles(right, n % 2 * 4);
        if constexpr (kBits == 5) {
          first = with_high_bits<1>(first, load_quad(rows, 16), n);
          second = with_high_bits<1>(second, load_quad(rows, 32), n);
        }
        use(Decoded{join(first, second), hn::Mul(scale_unit, unsigned_byte(scales[n / 4], n % 4)),
                    hn::Mul(offset_unit, unsigned_byte(offsets[n / 4], n % 4))},
            32 * n);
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
  static constexpr int kColumns = 256;
  static constexpr int kBytes = 210;
  using Decoded = Run<16, 63>;

  template <typename Use>
  HWY_INLINE static void decode(ByteRows rows, Use& use) {
    const Quad scales = load_quad(rows, 192);
    const Vector unit = high_f16(load_quad(rows, kBytes - 16)[3]);
    for (int half = 0; half < 2; ++half) {
      const ByteRows lows = {rows.first + 64 * half, rows.stride};
      const std::array low = {load_quad(lows, 0), load_quad(lows, 16), load_quad(lows, 32),
                              load_quad(lows, 48)};
      const std::array high = {load_quad(rows, 128 + 32 * half), load_quad(rows, 144 + 32 * half)};
#pragma GCC unroll 8
      for (int n = 0; n < 8; ++n) {
        const Vector scale =
            hn::Mul(unit, hn::ConvertTo(Floats(), signed_byte(scales[2 * half + n / 4], n % 4)));
        use(Decoded{with_high_bits<3>(nibbles(low[n % 4], n / 4 * 4), high[n % 2], n / 2 * 2),
                    scale, hn::Mul(scale, hn::Set(Floats(), 32.0F))},
            128 * half + 16 * n);
      }
    }
  }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
