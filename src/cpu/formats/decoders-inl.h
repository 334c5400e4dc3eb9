// Weight formats whose products are in FP32. A decoder walks one row. An unscaled one gives the
// vector at a column.
//
// A scaled one works in two passes, whose short chains of instructions keep a core fuller than one
// long chain does. `unpack` turns a piece of the row into `Unpacked` codes, at a vector's full
// width. `decode(column, piece, first, scales, use)` then calls `use(i, vector)` for each vector of
// `kStep` columns, which start at `first` in that piece. Scales come multiplied by `kUnit`.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_DECODERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_DECODERS_INL_H
#undef MOEFUSE_CPU_DECODERS_INL_H
#else
#define MOEFUSE_CPU_DECODERS_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/formats/scales-inl.h"
#include "cpu/formats/weights.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

// One row's codes, each of which holds `kValues` weights.
template <typename Code, int kValues = 1>
class Codes {
 public:
  static constexpr std::int64_t kColumnsInLine =
      kLineFloats * sizeof(float) / sizeof(Code) * kValues;

  HWY_INLINE void start_row(const Weights& weights, std::int64_t row, std::size_t column = 0) {
    row_ = static_cast<const Code*>(weights.data) + row * weights.stride + column / kValues;
  }
  HWY_INLINE const Code* at(std::size_t column) const { return row_ + column / kValues; }

 private:
  const Code* row_ = nullptr;
};

// Each format that is not GGUF's specialises it.
template <DType kCode>
struct Decoder;

template <>
struct Decoder<DType::kF32> : Codes<float> {
  HWY_INLINE Vector operator()(std::int64_t column) const {
    return hn::LoadU(Floats(), at(column));
  }
};

template <>
struct Decoder<DType::kF16> : Codes<std::uint16_t> {
  HWY_INLINE Vector operator()(std::int64_t column) const { return load_f16(at(column)); }
};

template <>
struct Decoder<DType::kBF16> : Codes<std::uint16_t> {
  HWY_INLINE Vector operator()(std::int64_t column) const { return load_bf16(at(column)); }
};

// The most that `unpack` takes, and the room that it needs.
constexpr std::size_t kPieceColumns = 256;

template <>
struct Decoder<DType::kF8E4M3> : Codes<std::int8_t> {
  using Unpacked = std::uint16_t;
  static constexpr int kStep = 16;
  static constexpr int kUnit = kE4M3OverF16;

  HWY_INLINE void unpack(std::size_t column, std::size_t count, RowScales /*scales*/,
                         Unpacked* out) const {
    const hn::CappedTag<std::uint16_t, kStep> halves;
    for (std::size_t i = unpack_numbers(at(column), count, out); i < count;
         i += hn::Lanes(halves)) {
      hn::Store(e4m3_as_f16(halves, at(column) + i), halves, out + i);
    }
  }

  HWY_INLINE static void decode(std::size_t column, const Unpacked* piece, std::size_t first,
                                RowScales scales, const auto& use) {
#pragma GCC unroll 4
    for (int i = 0; i < kStep / kLanes; ++i) {
      use(i, hn::Mul(load_f16(piece + first + i * kLanes), scales.at(column)));
    }
  }

 private:
  // Looking for NaN costs half as much as converting it. Returns how many codes are done, which is
  // none if there was one.
  HWY_INLINE static std::size_t unpack_numbers([[maybe_unused]] const std::int8_t* codes,
                                               [[maybe_unused]] std::size_t count,
                                               [[maybe_unused]] Unpacked* out) {
#if HWY_TARGET == HWY_SCALAR
    return 0;
#else
    const hn::Repartition<std::int8_t, Words> bytes;
    const hn::Repartition<std::uint16_t, Words> halves;
    auto largest = hn::Zero(bytes);
    std::size_t done = 0;
#pragma GCC unroll 4
    for (; done + 4 * kLanes <= count; done += 4 * kLanes) {
      largest = hn::Max(largest, hn::And(hn::LoadU(bytes, codes + done), hn::Set(bytes, 0x7F)));
      for (const std::size_t i : {done, done + std::size_t{2 * kLanes}}) {
        hn::Store(hn::And(e4m3_fields(halves, codes + i), hn::Set(halves, 0xBFFF)), halves,
                  out + i);
      }
    }
    return hn::AllFalse(bytes, hn::Eq(largest, hn::Set(bytes, 0x7F))) ? done : 0;
#endif
  }
};

template <typename Code>
HWY_INLINE Vector load_integers(const Code* codes) {
  IntVector values = hn::PromoteTo(Ints(), hn::LoadU(LanesOf<Code>(), codes));
  if constexpr (std::is_unsigned_v<Code>) values = hn::Sub(values, hn::Set(Ints(), 128));
  return hn::ConvertTo(Floats(), values);
}

// For formats that need no first pass.
struct OnePass {
  struct Unpacked {};

  HWY_INLINE static void unpack(std::size_t /*column*/, std::size_t /*count*/, RowScales /*scales*/,
                                Unpacked* /*out*/) {}
};

template <typename Code>
struct ByteDecoder : Codes<Code>, OnePass {
  static constexpr int kStep = 16;
  static constexpr int kUnit = 1;

  HWY_INLINE void decode(std::size_t column, const Unpacked* /*piece*/, std::size_t /*first*/,
                         RowScales scales, const auto& use) const {
#pragma GCC unroll 4
    for (int i = 0; i < kStep / kLanes; ++i) {
      use(i, hn::Mul(load_integers(this->at(column) + i * kLanes), scales.at(column)));
    }
  }
};

template <>
struct Decoder<DType::kI8> : ByteDecoder<std::int8_t> {};
template <>
struct Decoder<DType::kU8> : ByteDecoder<std::uint8_t> {};

// The high byte of each e2m1 value as an F16, whose low byte is 0.
alignas(16) constexpr std::array<std::uint8_t, 16> kE2M1HighBytes = {
    0x00, 0x38, 0x3C, 0x3E, 0x40, 0x42, 0x44, 0x46, 0x80, 0xB8, 0xBC, 0xBE, 0xC0, 0xC2, 0xC4, 0xC6};

// Integers have zero points, and e2m1 may have a scale for each half of a step.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

template <bool kIsInteger>
struct NibbleDecoder : Codes<std::uint8_t, 2>, OnePass {
  static_assert(kHasNibbleTable);
  static constexpr int kStep = 32;
  static constexpr int kUnit = 1;

  HWY_INLINE void decode(std::size_t column, const Unpacked* /*piece*/, std::size_t /*first*/,
                         RowScales scales, const auto& use) const {
    // Lane j gets bytes j / 2 and 8 + j / 2. The permutation ignores all but an index's low 4 bits.
    alignas(64) static constexpr auto kPlaces = [] {
      std::array<std::uint32_t, kLanes> places{};
      for (std::uint32_t j = 0; j < kLanes; ++j) places[j] = j / 2 + ((8 + j / 2) << 8);
      return places;
    }();
    const auto bytes = hn::LoadDup128(hn::Full512<std::uint8_t>(), at(column));
    const WordVector both = hn::Shr(hn::TableLookupBytes(bytes, hn::Load(Words(), kPlaces.data())),
                                    hn::OddEven(hn::Set(Words(), 4), hn::Zero(Words())));
    const Vector first = hn::Mul(values(column, scales), scales.at(column));
    const Vector second =
        kIsInteger ? first : hn::Mul(values(column, scales), scales.at(column + 16));
    use(0, Vector{_mm512_permutexvar_ps(both.raw, first.raw)});
    use(1, Vector{_mm512_permutexvar_ps(hn::ShiftRight<8>(both).raw, second.raw)});
  }

  HWY_INLINE static Vector values(std::size_t column, RowScales scales) {
    if constexpr (kIsInteger) {
      alignas(64) static constexpr std::array<float, 16> kCodes = {0, 1, 2,  3,  4,  5,  6,  7,
                                                                   8, 9, 10, 11, 12, 13, 14, 15};
      return hn::Sub(hn::Load(Floats(), kCodes.data()),
                     hn::BitCast(Floats(), scales.zero_point_at(column)));
    } else {
      const auto high = hn::Load(LanesOf<std::uint8_t>(), kE2M1HighBytes.data());
      return widen_f16(hn::ShiftLeft<8>(hn::PromoteTo(LanesOf<std::uint16_t>(), high)));
    }
  }
};

#else

template <bool kIsInteger>
struct NibbleDecoder : Codes<std::uint8_t, 2> {
  using Unpacked = std::conditional_t<kIsInteger, std::int8_t, std::uint16_t>;
  static constexpr int kStep = 32;
  static constexpr int kUnit = 1;

  HWY_INLINE void unpack(std::size_t column, std::size_t count, RowScales scales,
                         Unpacked* out) const {
#if HWY_TARGET == HWY_SCALAR
    for (std::size_t i = 0; i < count; ++i) {
      const int code = *at(column + i) >> i % 2 * 4 & 15;
      out[i] = kIsInteger ? code - hn::GetLane(scales.zero_point_at(column + i)) % 256
                          : kE2M1HighBytes[code] << 8;
    }
#else
    const Bytes bytes;
    const auto unpack_from = [&](auto packed, std::size_t i) MOEFUSE_LAMBDA {
      const auto even = values_of(packed, column + i, scales);
      const auto odd = values_of(
          hn::BitCast(bytes, hn::ShiftRight<4>(hn::BitCast(Words(), packed))), column + i, scales);
      store(hn::InterleaveLower(bytes, even, odd), out + i);
      store(hn::InterleaveUpper(bytes, even, odd), out + i + 4 * kLanes);
    };
    std::size_t i = 0;
#pragma GCC unroll 4
    for (; i + kGroup <= count; i += kGroup) unpack_from(hn::LoadU(bytes, at(column + i)), i);
    if (count % kGroup != 0) unpack_from(hn::LoadDup128(bytes, at(column + i)), i);
#endif
  }

  HWY_INLINE static void decode(std::size_t column, const Unpacked* piece, std::size_t first,
                                RowScales scales, const auto& use) {
    // Steps that were unpacked together alternate, 16 bytes at a time.
    constexpr std::size_t kSteps = std::max<std::size_t>(1, kGroup / kStep);
    constexpr std::size_t kRun = 16 / sizeof(Unpacked);
    const std::size_t step = first / kStep;
    const Unpacked* codes = piece + step / kSteps * kSteps * kStep + step % kSteps * kRun;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kStep; i += kLanes) {
      const Unpacked* own = codes + i / kRun * kRun * kSteps + i % kRun;
      if constexpr (kIsInteger) {
        use(i / kLanes, hn::Mul(load_integers(own), scales.at(column)));
      } else {
        use(i / kLanes, hn::Mul(load_f16(own), scales.at(column + i / 16 * 16)));
      }
    }
  }

 private:
  // The columns in a vector of codes.
  static constexpr std::size_t kGroup = 8 * kLanes;

#if HWY_TARGET != HWY_SCALAR
  using Bytes = hn::Repartition<std::uint8_t, Words>;

  // Of the low nibbles: an integer, or an F16's high byte.
  HWY_INLINE static hn::Vec<Bytes> values_of(hn::Vec<Bytes> packed, std::size_t column,
                                             RowScales scales) {
    const auto nibbles = hn::And(packed, hn::Set(Bytes(), 15));
    if constexpr (!kIsInteger) {
      return hn::TableLookupBytes(hn::LoadDup128(Bytes(), kE2M1HighBytes.data()), nibbles);
    }
    WordVector zero_points = scales.zero_point_at(column);
    if constexpr (kGroup > kStep) {
      zero_points =
          hn::ConcatUpperLower(Words(), scales.zero_point_at(column + kStep), zero_points);
    }
    return hn::Sub(nibbles, hn::BitCast(Bytes(), zero_points));
  }

  HWY_INLINE static void store(hn::Vec<Bytes> values, Unpacked* out) {
    const hn::Repartition<Unpacked, Words> wide;
    if constexpr (kIsInteger) {
      hn::Store(hn::BitCast(wide, values), wide, out);
    } else {
      hn::Store(hn::ZipLower(wide, hn::Zero(Bytes()), values), wide, out);
      hn::Store(hn::ZipUpper(wide, hn::Zero(Bytes()), values), wide, out + 2 * kLanes);
    }
  }
#endif
};

#endif

template <>
struct Decoder<DType::kF4E2M1x2> : NibbleDecoder<false> {};
template <>
struct Decoder<DType::kI4x2> : NibbleDecoder<true> {};

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
