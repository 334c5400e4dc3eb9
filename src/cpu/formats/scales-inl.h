// Turns the scales and zero points of a few rows into FP32, apart from the loops over weights,
// which so need not know their dtype.
//
// Highway includes this file once for each instruction set, which the guard allows.
#if defined(MOEFUSE_CPU_SCALES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEFUSE_CPU_SCALES_INL_H
#undef MOEFUSE_CPU_SCALES_INL_H
#else
#define MOEFUSE_CPU_SCALES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "cpu/formats/weights.h"
#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

// The most columns whose scales are read at once. It is a whole number of blocks.
constexpr std::int64_t kSpanColumns = 16 * kScaleBlock;
constexpr std::int64_t kSpanBlocks = kSpanColumns / kFp8ScaleColumns;

// Whether one vector can hold the scaled value of every 4-bit code.
constexpr bool kHasNibbleTable = kLanes == 16;

// Of one row's blocks in a span.
struct SpanScales {
  alignas(64) std::array<float, kSpanBlocks> scales;
  // With a table of nibbles the bits of a float, and otherwise the same byte four times.
  alignas(64) std::array<std::uint32_t, kSpanBlocks> zero_points;
};

// Finds a column's block among them. Columns count from the span's start.
struct RowScales {
  const SpanScales& span;
  std::uint64_t shift;

  HWY_INLINE Vector at(std::size_t column) const {
    return hn::Set(Floats(), span.scales[column >> shift]);
  }
  HWY_INLINE WordVector zero_point_at(std::size_t column) const {
    return hn::Set(Words(), span.zero_points[column >> shift]);
  }
};

// An e4m3 code's fields, moved into an F16's, stand for 1/256 of its value, subnormals included.
constexpr int kE4M3OverF16 = 256;

// Bit 14 is left as a copy of the sign.
template <typename Halves>
HWY_INLINE hn::Vec<Halves> e4m3_fields(Halves halves, const std::int8_t* codes) {
  const auto extended = hn::PromoteTo(hn::RebindToSigned<Halves>(),
                                      hn::LoadU(hn::Rebind<std::int8_t, Halves>(), codes));
  return hn::ShiftLeft<7>(hn::BitCast(halves, extended));
}

// Bit 14 must be clear but for NaN, the one magnitude that carries into it when one is added.
template <typename Halves>
HWY_INLINE hn::Vec<Halves> e4m3_as_f16(Halves halves, const std::int8_t* codes) {
  const auto moved = e4m3_fields(halves, codes);
  return hn::Xor(moved, hn::And(hn::Add(moved, hn::Set(halves, 0x80)), hn::Set(halves, 0x4000)));
}

HWY_INLINE Vector load_f16(const std::uint16_t* codes) {
  return widen_f16(hn::LoadU(LanesOf<std::uint16_t>(), codes));
}

HWY_INLINE Vector load_bf16(const std::uint16_t* codes) {
  const WordVector words = hn::PromoteTo(Words(), hn::LoadU(LanesOf<std::uint16_t>(), codes));
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(words));
}

// For up to `kMostRows` rows at a time. Scales are multiplied by `kUnit`, a power of two.
template <int kUnit>
class ScaleReader {
 public:
  static constexpr int kMostRows = 4;

  // No row after `last_row` need exist.
  ScaleReader(const Weights& weights, std::int64_t last_row)
      : weights_(weights),
        row_shift_(shift_for(weights.block.rows)),
        shift_(shift_for(weights.block.columns)),
        end_(index_of(last_row, weights.columns - 1) + 1) {
    if (weights.dtype != DType::kI4x2 || weights.zero_points != nullptr) return;
    for (SpanScales& span : spans_) {
      span.zero_points.fill(hn::GetLane(as_zero_points(hn::Set(Words(), 8))));
    }
  }

  HWY_NOINLINE void read(std::span<const std::int64_t> rows, std::int64_t first_column,
                         std::int64_t columns) {
    const auto read_scales = [&]<typename Code>(Vector (*load)(const Code*)) MOEFUSE_LAMBDA {
      for_each_vector(static_cast<const Code*>(weights_.scales), rows, first_column, columns,
                      [&](const Code* codes, SpanScales& span, std::int64_t i) MOEFUSE_LAMBDA {
                        const Vector scales = load(codes);
                        hn::Store(kUnit == 1 ? scales : hn::Mul(scales, hn::Set(Floats(), kUnit)),
                                  Floats(), &span.scales[i]);
                      });
    };
    if (weights_.zero_points != nullptr) {
      for_each_vector(
          weights_.zero_points, rows, first_column, columns,
          [](const std::uint8_t* codes, SpanScales& span, std::int64_t i) MOEFUSE_LAMBDA {
            hn::Store(as_zero_points(load_bytes(codes)), Words(), &span.zero_points[i]);
          });
    }
    switch (weights_.scale_dtype) {
      case DType::kF8E4M3:
        return read_scales(load_e4m3);
      case DType::kF8E8M0:
        return read_scales(load_e8m0);
      case DType::kBF16:
        return read_scales(load_bf16);
      case DType::kF16:
        return read_scales(load_f16);
      default:
        return read_scales(load_f32);
    }
  }

  // Of `rows[r]` in the last call of `read`.
  HWY_INLINE RowScales operator[](std::size_t r) const { return {spans_[r], shift_}; }

 private:
  static constexpr std::size_t kLeadBytes = 512;

  // A side that is no power of two spans the matrix, so rounding it up changes nothing.
  static std::uint64_t shift_for(std::uint64_t side) { return std::bit_width(side - 1); }

  HWY_INLINE std::int64_t index_of(std::int64_t row, std::int64_t column) const {
    return (row >> row_shift_) * weights_.scale_stride + (column >> shift_);
  }

  template <typename Code>
  HWY_INLINE void for_each_vector(const Code* all, std::span<const std::int64_t> rows,
                                  std::int64_t first_column, std::int64_t columns,
                                  const auto& keep) {
    const std::int64_t blocks = ((columns - 1) >> shift_) + 1;
    for (std::size_t r = 0; r < rows.size(); ++r) {
      const std::int64_t first = index_of(rows[r], first_column);
      const Code* codes = all + first;
      for (std::size_t i = 0; i < blocks * sizeof(Code); i += kLineBytes) {
        __builtin_prefetch(codes + (kLeadBytes + i) / sizeof(Code));
      }
      // A vector may run on into the next rows' scales, but not beyond the last.
      std::array<Code, kSpanBlocks> copy;
      if (first + blocks + kLanes > end_) [[unlikely]] {
        std::fill(std::copy_n(codes, blocks, copy.begin()), copy.end(), Code{});
        codes = copy.data();
      }
      for (std::int64_t i = 0; i < blocks; i += kLanes) keep(codes + i, spans_[r], i);
    }
  }

  HWY_INLINE static WordVector load_bytes(const std::uint8_t* codes) {
    return hn::PromoteTo(Words(), hn::LoadU(LanesOf<std::uint8_t>(), codes));
  }

  HWY_INLINE static WordVector as_zero_points(WordVector bytes) {
    return kHasNibbleTable
               ? hn::BitCast(Words(), hn::ConvertTo(Floats(), hn::BitCast(Ints(), bytes)))
               : hn::Mul(bytes, hn::Set(Words(), 0x01010101));
  }

  HWY_INLINE static Vector load_f32(const float* values) { return hn::LoadU(Floats(), values); }

  HWY_INLINE static Vector load_e4m3(const std::int8_t* codes) {
    return hn::Mul(widen_f16(e4m3_as_f16(LanesOf<std::uint16_t>(), codes)),
                   hn::Set(Floats(), kE4M3OverF16));
  }

  // Byte 0 is the subnormal 2^-127. Byte 255 is first infinity, and 0 times that is NaN.
  HWY_INLINE static Vector load_e8m0(const std::uint8_t* codes) {
    const IntVector bits = hn::ShiftLeft<23>(hn::BitCast(Ints(), load_bytes(codes)));
    const Vector powers = hn::BitCast(Floats(), hn::Max(bits, hn::Set(Ints(), 1 << 22)));
    return hn::MulAdd(powers, hn::Zero(Floats()), powers);
  }

  std::array<SpanScales, kMostRows> spans_;
  const Weights& weights_;
  std::uint64_t row_shift_;
  std::uint64_t shift_;
  std::int64_t end_;
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
