// Weight formats. A decoder walks one row in runs of weights that share a scale, and turns one
// vector's worth of codes at a time into FP32.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_DECODERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_DECODERS_INL_H
#undef MOEFUSE_CPU_DECODERS_INL_H
#else
#define MOEFUSE_CPU_DECODERS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/formats/weights.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/vectors-inl.h"
#include "math/formats.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

constexpr std::int64_t kLongestRun = kScaleBlock;

inline constexpr std::array<float, 256> kE8M0Values = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 256; ++code) values[code] = math::e8m0_to_float(code);
  return values;
}();

inline constexpr std::array<float, 256> kE4M3Values = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 256; ++code) values[code] = math::e4m3_to_float(code);
  return values;
}();

// One row's codes, each of which holds `kValues` weights.
template <typename Code, int kValues = 1>
class Codes {
 public:
  static constexpr std::int64_t kColumnsInLine =
      kLineFloats * sizeof(float) / sizeof(Code) * kValues;

  HWY_INLINE void start_row(const Weights& weights, std::int64_t row) {
    row_ = static_cast<const Code*>(weights.data) + row * weights.stride;
  }
  HWY_INLINE const Code* at(std::size_t column) const { return row_ + column / kValues; }

 private:
  const Code* row_ = nullptr;
};

template <typename Code>
struct Unscaled : Codes<Code> {
  static constexpr std::int64_t run_length(const Weights& /*weights*/) { return kLongestRun; }
  HWY_INLINE void start_run(const Weights& /*weights*/, std::int64_t /*column*/) {}
};

template <typename Code, int kValues = 1>
class Scaled : public Codes<Code, kValues> {
 public:
  HWY_INLINE void start_row(const Weights& weights, std::int64_t row) {
    Codes<Code, kValues>::start_row(weights, row);
    first_scale_ = row / weights.block.rows * weights.scale_stride;
    // A division for each run would cost more than a short run does. A block whose width is no
    // power of two spans the row, so rounding it up changes nothing.
    block_shift_ = std::bit_width(static_cast<std::uint64_t>(weights.block.columns - 1));
  }

 protected:
  HWY_INLINE std::int64_t block_at(std::int64_t column) const {
    return first_scale_ + (column >> block_shift_);
  }

  HWY_INLINE float scale_at(const Weights& weights, std::int64_t column) const {
    const std::int64_t i = block_at(column);
    switch (weights.scale_dtype) {
      case DType::kF8E4M3:
        return kE4M3Values[static_cast<const std::uint8_t*>(weights.scales)[i]];
      case DType::kF8E8M0:
        return kE8M0Values[static_cast<const std::uint8_t*>(weights.scales)[i]];
      case DType::kBF16:
        return math::bf16_to_float(static_cast<const std::uint16_t*>(weights.scales)[i]);
      case DType::kF16:
        return math::f16_to_float(static_cast<const std::uint16_t*>(weights.scales)[i]);
      default:
        return static_cast<const float*>(weights.scales)[i];
    }
  }

 private:
  std::int64_t first_scale_ = 0;
  std::uint64_t block_shift_ = 0;
};

// Each format that is not GGUF's specialises it.
template <DType kCode>
struct Decoder;

template <>
struct Decoder<DType::kF32> : Unscaled<float> {
  HWY_INLINE Vector operator()(std::int64_t column) const {
    return hn::LoadU(Floats(), at(column));
  }
};

template <>
struct Decoder<DType::kF16> : Unscaled<std::uint16_t> {
  HWY_INLINE Vector operator()(std::int64_t column) const {
    return widen_f16(hn::LoadU(LanesOf<std::uint16_t>(), at(column)));
  }
};

template <>
struct Decoder<DType::kBF16> : Unscaled<std::uint16_t> {
  HWY_INLINE Vector operator()(std::int64_t column) const {
    const auto codes = hn::LoadU(LanesOf<std::uint16_t>(), at(column));
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), codes)));
  }
};

// An e4m3 code's fields, moved into an F16's, stand for 1/256 of its value, subnormals included.
template <>
struct Decoder<DType::kF8E4M3> : Scaled<std::int8_t> {
  static constexpr std::int64_t run_length(const Weights& weights) {
    return std::min(weights.block.columns, kLongestRun);
  }

  HWY_INLINE void start_run(const Weights& weights, std::int64_t column) {
    scale_ = 256.0F * scale_at(weights, column);
  }

  HWY_INLINE Vector operator()(std::int64_t column) const {
    const LanesOf<std::uint16_t> halves;
    const auto codes = hn::LoadU(LanesOf<std::int8_t>(), at(column));
    const auto extended = hn::PromoteTo(LanesOf<std::int16_t>(), codes);
    const auto moved = hn::ShiftLeft<7>(hn::BitCast(halves, extended));
    // Bit 14 is now a copy of the sign. It must be clear but for NaN, the one magnitude that
    // carries into it when one is added.
    const auto bit_14 = hn::And(hn::Add(moved, hn::Set(halves, 0x80)), hn::Set(halves, 0x4000));
    return hn::Mul(widen_f16(hn::Xor(moved, bit_14)), hn::Set(Floats(), scale_));
  }

 private:
  float scale_ = 0;
};

template <typename Code>
class ByteDecoder : public Scaled<Code> {
 public:
  static constexpr std::int64_t run_length(const Weights& weights) {
    return std::min(weights.block.columns, kLongestRun);
  }

  HWY_INLINE void start_run(const Weights& weights, std::int64_t column) {
    scale_ = this->scale_at(weights, column);
  }

  HWY_INLINE Vector operator()(std::int64_t column) const {
    IntVector values = hn::PromoteTo(Ints(), hn::LoadU(LanesOf<Code>(), this->at(column)));
    if constexpr (std::is_unsigned_v<Code>) values = hn::Sub(values, hn::Set(Ints(), 128));
    return hn::Mul(hn::ConvertTo(Floats(), values), hn::Set(Floats(), scale_));
  }

 private:
  float scale_ = 0;
};

template <>
struct Decoder<DType::kI8> : ByteDecoder<std::int8_t> {};
template <>
struct Decoder<DType::kU8> : ByteDecoder<std::uint8_t> {};

// `Values::values` turns codes from 0 to 15 into what they stand for.
template <typename Values>
class NibbleDecoder : public Scaled<std::uint8_t, 2> {
 public:
  static constexpr std::int64_t run_length(const Weights& weights) {
    return std::min<std::int64_t>(weights.block.columns, kSmallScaleBlock);
  }

  HWY_INLINE void start_run(const Weights& weights, std::int64_t column) {
    factors_ = hn::Set(Floats(), scale_at(weights, column));
    if (weights.zero_points != nullptr) zero_point_ = weights.zero_points[block_at(column)];
    if constexpr (kHasTable)
      factors_ = hn::Mul(Values::values(lane_numbers(), zero_point_), factors_);
  }

  HWY_INLINE Vector operator()(std::int64_t column) const {
    auto words = hn::Set(Words(), word_from(column));
    if constexpr (kLanes > 8) {
      words =
          hn::IfThenElse(hn::FirstN(Words(), 8), words, hn::Set(Words(), word_from(column + 8)));
    }
    const auto shifts = hn::ShiftLeft<2>(hn::And(lane_numbers(), hn::Set(Words(), 7)));
    const auto codes = hn::And(hn::Shr(words, shifts), hn::Set(Words(), 15));
    if constexpr (kHasTable) {
      return hn::TableLookupLanes(factors_, hn::IndicesFromVec(Floats(), codes));
    } else {
      return hn::Mul(Values::values(codes, zero_point_), factors_);
    }
  }

 private:
  // Whether one vector can hold the scaled value of every code.
  static constexpr bool kHasTable = kLanes == 16;

  HWY_INLINE static hn::Vec<Words> lane_numbers() {
    static constexpr std::array<std::uint32_t, 16> kNumbers = {0, 1, 2,  3,  4,  5,  6,  7,
                                                               8, 9, 10, 11, 12, 13, 14, 15};
    return hn::LoadU(Words(), kNumbers.data());
  }

  // The codes from `column` to the next multiple of 8, the first in the lowest bits.
  HWY_INLINE std::uint32_t word_from(std::size_t column) const {
    const std::size_t skipped = kLanes < 8 ? column % 8 : 0;
    std::uint32_t word = 0;
    std::memcpy(&word, at(column - skipped), sizeof(word));
    return word >> (4 * skipped);
  }

  // The run's scale, or with a table each code's value times it.
  Vector factors_;
  float zero_point_ = 8;
};

template <>
struct Decoder<DType::kF4E2M1x2> : NibbleDecoder<Decoder<DType::kF4E2M1x2>> {
  HWY_INLINE static Vector values(hn::Vec<Words> codes, float /*zero_point*/) {
    // Read as normal numbers, the subnormals 0 and 0.5 come out as 0.5 and 0.75.
    const auto fields = hn::Add(hn::And(codes, hn::Set(Words(), 7)), hn::Set(Words(), 2 * 126));
    const Vector normal = hn::BitCast(Floats(), hn::ShiftLeft<22>(fields));
    const Vector subnormal = hn::Sub(hn::Add(normal, normal), hn::Set(Floats(), 1.0F));
    return hn::CopySignToAbs(hn::Min(normal, subnormal),
                             hn::BitCast(Floats(), hn::ShiftLeft<28>(codes)));
  }
};

template <>
struct Decoder<DType::kI4x2> : NibbleDecoder<Decoder<DType::kI4x2>> {
  HWY_INLINE static Vector values(hn::Vec<Words> codes, float zero_point) {
    const Vector stored = hn::ConvertTo(Floats(), hn::BitCast(LanesOf<std::int32_t>(), codes));
    return hn::Sub(stored, hn::Set(Floats(), zero_point));
  }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
