#include "cpu/simd/rows.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "math/formats.h"

namespace moefuse::cpu {
namespace {

// Which of two NaNs an instruction passes on depends on the order of its operands, and the
// compiler may choose that anew for each tile shape.
float with_one_nan(float value) {
  return std::isnan(value) ? std::numeric_limits<float>::quiet_NaN() : value;
}

template <auto kConvert, typename From, typename To>
void convert(const From* from, std::size_t count, To* to) {
  for (std::size_t i = 0; i < count; ++i) to[i] = kConvert(from[i]);
}

}  // namespace

Rows RowStore::take(std::int64_t count, std::int64_t width) {
  // An odd number of lines spreads a column over all of the cache's sets.
  const std::int64_t stride = ((width + kLineFloats - 1) / kLineFloats | 1) * kLineFloats;
  const std::size_t size = count * stride + kLineFloats;
  if (memory_.size() < size) {
    memory_ = std::vector<float>();  // Frees the old rows first.
    memory_.resize(size);
  }
  void* start = memory_.data();
  std::size_t space = size * sizeof(float);
  std::align(kLineFloats * sizeof(float), 0, start, space);
  return {static_cast<float*>(start), count, width, stride};
}

void load_row(const Tensor& tensor, std::int64_t row, std::int64_t first_column,
              std::span<float> values) {
  if (tensor.dtype == DType::kF32) {
    std::copy_n(row_of<float>(tensor, row) + first_column, values.size(), values.data());
    return;
  }
  const std::uint16_t* codes = row_of<std::uint16_t>(tensor, row) + first_column;
  if (tensor.dtype == DType::kF16) {
    convert<math::f16_to_float>(codes, values.size(), values.data());
  } else {
    convert<math::bf16_to_float>(codes, values.size(), values.data());
  }
}

void store_row(std::span<const float> values, const Tensor& tensor, std::int64_t row) {
  if (tensor.dtype == DType::kF32) {
    convert<with_one_nan>(values.data(), values.size(), row_of<float>(tensor, row));
  } else if (tensor.dtype == DType::kF16) {
    convert<math::float_to_f16>(values.data(), values.size(), row_of<std::uint16_t>(tensor, row));
  } else {
    convert<math::float_to_bf16>(values.data(), values.size(), row_of<std::uint16_t>(tensor, row));
  }
}

}  // namespace moefuse::cpu
