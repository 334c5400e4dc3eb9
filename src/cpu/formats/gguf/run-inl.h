// What the decoders of GGUF's block formats share. docs/numerics.md has the layouts.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_RUN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_RUN_INL_H
#undef MOEFUSE_CPU_RUN_INL_H
#else
#define MOEFUSE_CPU_RUN_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "cpu/simd/products-inl.h"
#include "moefuse/kinds.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

// `Gguf<code>::decode(rows, use)` reads one block from each of `kLanes` rows, a row to a lane, and
// calls `use(run, codes)` for each 32 weights in it, from left to right. It reads no byte outside
// those blocks. `codes(i)` makes word i of the run's eight, which so need no registers until they
// are used. `Gguf<code>::Decoded` is the type of `run`.
template <DType kCode>
struct Gguf;

using EightWords = std::array<WordVector, 8>;

struct NoOffsets {};

// Weights that are each `scale * (code - kZero) - offset`, with a scale and an offset for each of
// `kParts` equal parts. `kLargest` bounds `|code - kZero|`. Formats of one shape share their loops.
template <int kZeroCode, int kLargest, int kPartCount, bool kOffsets>
struct Run {
  static constexpr unsigned kZero = kZeroCode;
  static constexpr int kParts = kPartCount;
  static constexpr bool kHasOffsets = kOffsets;
  static constexpr bool kIsSigned = kZero == 0 && kLargest >= kNegatableCodes;
  static constexpr bool kIsNegatable = kLargest == kNegatableCodes;
  // Words whose products go into one partial sum.
  static constexpr int kStep =
      std::bit_floor<unsigned>(std::min(8 / kParts, words_in_partial(kLargest)));
  // Few inputs come near their largest, so sums twice as long nearly always fit: they do if an
  // input's load is at most `kLongStepLoad`. Both steps give the same integers.
  static constexpr int kLongStep = kIsSigned ? kStep : std::min(8 / kParts, 2 * kStep);
  static constexpr int kLongStepLoad = INT16_MAX / kLargest;

  PartScales<kParts> scales;
  [[no_unique_address]] std::conditional_t<kOffsets, std::array<Vector, kParts>, NoOffsets>
      offsets = {};
};

// `kZero` is a power of two, and codes are below twice that.
template <int kZero, int kParts = 1>
using CentredRun = Run<kZero, kZero, kParts, false>;
template <int kBits, int kParts = 1>
using OffsetRun = Run<0, (1 << kBits) - 1, kParts, true>;
using ByteRun = Run<kZeroOfBytes, kSignedCodes, 1, false>;
using Iq4Run = std::conditional_t<kHasShortPartials, Run<0, kNegatableCodes, 1, false>, ByteRun>;

HWY_INLINE Vector low_f16(WordVector words) {
  return widen_f16(hn::TruncateTo(LanesOf<std::uint16_t>(), words));
}

HWY_INLINE Vector high_f16(WordVector words) { return low_f16(hn::ShiftRight<16>(words)); }

HWY_INLINE Vector first_f16(ByteRows rows) { return low_f16(load_quad(rows, 0)[0]); }

HWY_INLINE EightWords load_32_bytes(ByteRows rows, int offset) {
  const Quad a = load_quad(rows, offset);
  const Quad b = load_quad(rows, offset + 16);
  return {a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
}

// Word i of the low nibbles of 16 bytes, and then of their high ones.
HWY_INLINE WordVector nibbles(const Quad& packed, int i) {
  return byte_fields<15>(packed[i % 4], i / 4 * 4);
}

// The codes of a run whose zero is `zero`, for 16 weights.
constexpr ByteTable centred(const std::array<std::int8_t, 16>& weights, int zero) {
  ByteTable table{};
  for (int i = 0; i < 16; ++i) table[i] = weights[i] + zero;
  return table;
}

// Bytes from 0 to 63, less 32, as signed bytes.
HWY_INLINE WordVector less_32(WordVector bytes) {
  return hn::Xor(hn::Add(bytes, hn::Set(Words(), 96 * kEachByte)),
                 hn::Set(Words(), 128 * kEachByte));
}

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
