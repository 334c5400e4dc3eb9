#include "reference/numbers.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/fail.h"
#include "reference/reference.h"

namespace moefuse::reference {
namespace {

constexpr double kLargestE4M3 = 448;

struct FloatLayout {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity;
  bool has_nan = true;

  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
};

constexpr FloatLayout kF16{5, 10, true};
constexpr FloatLayout kBF16{8, 7, true};
constexpr FloatLayout kE4M3{4, 3, false};
constexpr FloatLayout kE2M1{2, 1, false, false};

double magnitude(FloatLayout layout, int exponent, int mantissa) {
  const int one = 1 << layout.mantissa_bits;
  if (exponent == (1 << layout.exponent_bits) - 1) {
    if (layout.has_infinity) return mantissa == 0 ? kInfinity : kNan;
    if (layout.has_nan && mantissa == one - 1) return kNan;
  }
  return std::ldexp(exponent == 0 ? mantissa : one + mantissa,
                    std::max(exponent, 1) - layout.bias() - layout.mantissa_bits);
}

// The value of every code. It takes no heap, because its first use may be in a parallel loop.
template <FloatLayout kLayout>
struct Table {
  std::array<double, 2 << (kLayout.exponent_bits + kLayout.mantissa_bits)> values;

  Table() {
    std::size_t code = 0;
    for (const double sign : {1.0, -1.0}) {
      for (int exponent = 0; exponent < 1 << kLayout.exponent_bits; ++exponent) {
        for (int mantissa = 0; mantissa < 1 << kLayout.mantissa_bits; ++mantissa) {
          values[code++] = sign * magnitude(kLayout, exponent, mantissa);
        }
      }
    }
  }
};

template <typename Element>
const Element* row_of(const Tensor& tensor, std::int64_t row) {
  return static_cast<const Element*>(tensor.data) + row * tensor.strides[0];
}

template <FloatLayout kLayout>
double value_of(unsigned code) {
  static const Table<kLayout> kTable;
  return kTable.values[code];
}

template <typename Code, typename Decode>
void decode(const Tensor& tensor, std::int64_t row, std::span<double> values, Decode value) {
  const Code* codes = row_of<Code>(tensor, row);
  const std::int64_t step = tensor.strides[tensor.rank() - 1];
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = value(codes[i * step]);
}

template <typename Code, FloatLayout kLayout>
void look_up(const Tensor& tensor, std::int64_t row, std::span<double> values) {
  decode<Code>(tensor, row, values, [](Code code) { return value_of<kLayout>(code); });
}

template <typename Decode>
void decode_nibbles(const Tensor& tensor, std::int64_t row, std::span<double> values,
                    Decode value) {
  const auto* bytes = row_of<std::uint8_t>(tensor, row);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = value(i % 2 == 0 ? bytes[i / 2] % 16 : bytes[i / 2] / 16);
  }
}

// Knows no largest value.
double round_to(FloatLayout layout, double value) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int exponent = std::max(std::ilogb(value), 1 - layout.bias());
  const double step = std::ldexp(1.0, exponent - layout.mantissa_bits);
  return std::nearbyint(value / step) * step;
}

template <typename T>
Matrix<T> shaped_like(const Tensor& tensor) {
  if (tensor.device != Device::cpu() || tensor.rank() < 1 || tensor.rank() > 2) {
    fail("reference: expected a tensor of rank 1 or 2 on the cpu, got {} on {}",
         to_string(tensor.shape), to_string(tensor.device));
  }
  return {tensor.rank() == 2 ? tensor.shape[0] : 1,
          tensor.shape[tensor.rank() - 1] * values_per_element(tensor.dtype)};
}

}  // namespace

void read_row(const Tensor& tensor, std::int64_t row, std::span<double> values) {
  if (is_gguf(tensor.dtype)) return read_gguf_row(tensor, row, values);
  switch (tensor.dtype) {
    case DType::kF32:
      return decode<float>(tensor, row, values, [](float value) { return value; });
    case DType::kF16:
      return look_up<std::uint16_t, kF16>(tensor, row, values);
    case DType::kBF16:
      return look_up<std::uint16_t, kBF16>(tensor, row, values);
    case DType::kF8E4M3:
      return look_up<std::uint8_t, kE4M3>(tensor, row, values);
    case DType::kF8E8M0:
      return decode<std::uint8_t>(tensor, row, values, [](int code) {
        return code == 255 ? kNan : std::ldexp(1.0, code - 127);
      });
    case DType::kF4E2M1x2:
      return decode_nibbles(tensor, row, values, value_of<kE2M1>);
    case DType::kI4x2:
      return decode_nibbles(tensor, row, values, [](int code) { return code - 8; });
    case DType::kI8:
      return decode<std::int8_t>(tensor, row, values, [](int code) { return code; });
    case DType::kU8:
      return decode<std::uint8_t>(tensor, row, values, [](int code) { return code - 128; });
    default:
      fail("reference: expected a floating-point tensor, got {}", to_string(tensor.dtype));
  }
}

double f16_value(std::uint16_t code) { return value_of<kF16>(code); }

double e2m1_value(unsigned code) { return value_of<kE2M1>(code); }

double round_to_bf16(double value) {
  const double rounded = round_to(kBF16, value);
  return std::abs(rounded) >= 0x1p128 ? rounded * kInfinity : rounded;
}

double round_to_e4m3(double value) {
  return std::clamp(round_to(kE4M3, value), -kLargestE4M3, kLargestE4M3);
}

void quantise_group(std::span<double> group) {
  double largest = 1e-30;
  for (const double value : group) largest = std::max(largest, std::abs(value));
  // The multiplier and the product are FP32 by definition. Scaled exactly, 16-bit inputs often
  // fall halfway between two e4m3 values, so these two roundings decide which one they become.
  const double multiplier = static_cast<float>(kLargestE4M3 / largest);
  for (double& value : group) {
    value = round_to_e4m3(static_cast<float>(value * multiplier)) * largest / kLargestE4M3;
  }
}

void quantise_to_int8(std::span<double> group) {
  double largest = 1e-30;
  for (const double value : group) largest = std::max(largest, std::abs(value));
  // FP32 for the same reason.
  const double multiplier = static_cast<float>(127 / largest);
  for (double& value : group) {
    value = std::nearbyint(static_cast<float>(value * multiplier)) * largest / 127;
  }
}

Values read_values(const Tensor& tensor) {
  Values result = shaped_like<double>(tensor);
  for (std::int64_t row = 0; row < result.rows; ++row) read_row(tensor, row, result.row(row));
  return result;
}

Ids read_ids(const Tensor& tensor) {
  Ids result = shaped_like<std::int64_t>(tensor);
  for (std::int64_t row = 0; row < result.rows; ++row) {
    if (tensor.dtype == DType::kI32) {
      std::copy_n(row_of<std::int32_t>(tensor, row), result.columns, result.row(row).begin());
    } else if (tensor.dtype == DType::kI64) {
      std::copy_n(row_of<std::int64_t>(tensor, row), result.columns, result.row(row).begin());
    } else {
      fail("reference: expected int32 or int64 ids, got {}", to_string(tensor.dtype));
    }
  }
  return result;
}

}  // namespace moefuse::reference
