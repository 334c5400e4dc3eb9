// The FP32 rows that the CPU back end computes on, and their way in and out of tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "moefuse/tensor.h"

namespace moefuse::cpu {

// A cache line, and the widest vector.
inline constexpr std::int64_t kLineFloats = 16;

// Rows that each start on a cache line.
struct Rows {
  float* data = nullptr;
  std::int64_t count = 0;
  std::int64_t width = 0;
  std::int64_t stride = 0;

  std::span<float> operator[](std::int64_t row) const {
    return {data + row * stride, static_cast<std::size_t>(width)};
  }
  Rows slice(std::int64_t first, std::int64_t size) const {
    return {data + first * stride, size, width, stride};
  }
};

// Memory for `Rows`. It only grows, so that a warm call takes no page faults.
class RowStore {
 public:
  // The rows hold leftovers, and are valid until the next call.
  Rows take(std::int64_t count, std::int64_t width);

 private:
  std::vector<float> memory_;
};

// These take F32, F16 or BF16. Columns count along the last axis, and a rank of 1 is one row.
void load_row(const Tensor& tensor, std::int64_t row, std::int64_t first_column,
              std::span<float> values);
void store_row(std::span<const float> values, const Tensor& tensor, std::int64_t row);

template <typename Element>
Element* row_of(const Tensor& tensor, std::int64_t row) {
  return static_cast<Element*>(tensor.data) + row * tensor.strides[0];
}

}  // namespace moefuse::cpu
