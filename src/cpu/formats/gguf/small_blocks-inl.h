// GGUF's formats whose blocks are one run.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_SMALL_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_SMALL_BLOCKS_INL_H
#undef MOEFUSE_CPU_SMALL_BLOCKS_INL_H
#else
#define MOEFUSE_CPU_SMALL_BLOCKS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>

#include "core/code_books.h"
#include "cpu/formats/gguf/run-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Gguf<DType::kGgufQ8_0> {
  using Decoded = ByteRun;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const EightWords bytes = load_32_bytes(rows, 2);
    use(Decoded{{first_f16(rows)}}, [&](int i) MOEFUSE_LAMBDA {
      return hn::Xor(bytes[i], hn::Set(Words(), kZeroOfBytes * kEachByte));
    });
  }
};

template <>
struct Gguf<DType::kGgufQ4_0> {
  using Decoded = CentredRun<8>;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad packed = load_quad(rows, 2);
    use(Decoded{{first_f16(rows)}}, [&](int i) MOEFUSE_LAMBDA { return nibbles(packed, i); });
  }
};

template <>
struct Gguf<DType::kGgufQ4_1> {
  using Decoded = OffsetRun<4>;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const WordVector head = load_quad(rows, 0)[0];
    const Quad packed = load_quad(rows, 4);
    use(Decoded{{low_f16(head)}, {hn::Neg(high_f16(head))}},
        [&](int i) MOEFUSE_LAMBDA { return nibbles(packed, i); });
  }
};

// The 4 bytes of fifth bits start at byte `kAt` of the head.
template <int kAt>
HWY_INLINE WordVector five_bits(const Quad& packed, const Quad& head, int i) {
  const WordVector bits = spread_bits(head[(kAt + i / 2) / 4], (kAt + i / 2) % 4);
  return hn::Or(nibbles(packed, i),
                i % 2 == 0 ? byte_fields<16>(hn::Add(bits, bits), 0) : byte_fields<16>(bits, 3));
}

template <>
struct Gguf<DType::kGgufQ5_0> {
  using Decoded = CentredRun<16>;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad head = load_quad(rows, 0);
    const Quad packed = load_quad(rows, 6);
    use(Decoded{{low_f16(head[0])}},
        [&](int i) MOEFUSE_LAMBDA { return five_bits<2>(packed, head, i); });
  }
};

template <>
struct Gguf<DType::kGgufQ5_1> {
  using Decoded = OffsetRun<5>;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad head = load_quad(rows, 0);
    const Quad packed = load_quad(rows, 8);
    use(Decoded{{low_f16(head[0])}, {hn::Neg(high_f16(head[0]))}},
        [&](int i) MOEFUSE_LAMBDA { return five_bits<4>(packed, head, i); });
  }
};

alignas(16) constexpr ByteTable kIq4Codes = centred(kIq4Values, kZeroOfBytes);

template <>
struct Gguf<DType::kGgufIQ4_NL> {
  using Decoded = Iq4Run;

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad packed = load_quad(rows, 2);
    use(Decoded{{first_f16(rows)}},
        [&](int i) MOEFUSE_LAMBDA { return look_up(kIq4Codes, nibbles(packed, i)); });
  }
};

template <>
struct Gguf<DType::kGgufMxfp4> {
  using Decoded = CentredRun<16>;
  // Twice each e2m1 value.
  alignas(16) static constexpr ByteTable kCodes = centred({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3,
                                                           -4, -6, -8, -12},
                                                          Decoded::kZero);

  HWY_INLINE static void decode(ByteRows rows, auto& use) {
    const Quad packed = load_quad(rows, 1);
    use(Decoded{{half_scale(unsigned_byte(load_quad(rows, 0)[0], 0))}},
        [&](int i) MOEFUSE_LAMBDA { return look_up(kCodes, nibbles(packed, i)); });
  }

  // 2^(byte - 128). Bytes 0 and 1 give subnormals.
  HWY_INLINE static Vector half_scale(IntVector byte) {
    const IntVector normal = hn::ShiftLeft<23>(hn::Sub(byte, hn::Set(Ints(), 1)));
    const IntVector subnormal = hn::ShiftLeft<21>(hn::Add(byte, hn::Set(Ints(), 1)));
    return hn::BitCast(Floats(), hn::Max(normal, subnormal));
  }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
