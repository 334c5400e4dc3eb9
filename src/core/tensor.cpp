#include "moefuse/tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "core/fail.h"

namespace moefuse {
namespace {

const detail::DTypeInfo& info(DType dtype) {
  const auto row = static_cast<std::size_t>(dtype);
  if (row < std::size(detail::kDTypes)) return detail::kDTypes[row];
  fail("dtype: expected a value of moefuse::DType, got {}", row);
}

Dims without_first(const Dims& dims) { return Dims(std::span(dims.begin() + 1, dims.end())); }

}  // namespace

std::int64_t size_of(DType dtype) { return info(dtype).bytes; }

std::string to_string(DType dtype) { return info(dtype).name; }

std::string to_string(Device device) {
  return device.kind == DeviceKind::kCpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

Dims::Dims(std::initializer_list<std::int64_t> values)
    : Dims(std::span(values.begin(), values.size())) {}

Dims::Dims(std::span<const std::int64_t> values) : rank_(static_cast<int>(values.size())) {
  if (values.size() > kMaxRank) {
    fail("shape: expected at most {} axes, got {}", kMaxRank, values.size());
  }
  std::copy(values.begin(), values.end(), values_.begin());
}

std::string to_string(const Dims& dims) { return fmt::format("[{}]", fmt::join(dims, ", ")); }

Tensor Tensor::view(void* data, DType dtype, const Dims& shape, Device device) {
  Tensor tensor{.data = data, .dtype = dtype, .device = device, .shape = shape, .strides = shape};
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    std::int64_t bytes = 0;
    if (shape[axis] < 0 || __builtin_mul_overflow(stride, shape[axis], &stride) ||
        __builtin_mul_overflow(stride, size_of(dtype), &bytes)) {
      fail("shape: expected sizes from 0 up that total under 2^63 bytes, got {}", to_string(shape));
    }
  }
  return tensor;
}

std::int64_t Tensor::num_elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

bool Tensor::is_packed() const {
  std::int64_t stride = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] > 1 && strides[axis] != stride) return num_elements() == 0;
    stride *= shape[axis];
  }
  return true;
}

Tensor Tensor::slice(int axis, std::int64_t begin, std::int64_t end) const {
  if (axis < 0 || axis >= rank() || begin < 0 || begin > end || end > shape[axis]) {
    fail("slice: expected a range inside {}, got [{}, {}) on axis {}", to_string(shape), begin, end,
         axis);
  }
  Tensor part = *this;
  part.shape[axis] = end - begin;
  if (data != nullptr) {
    part.data = static_cast<std::byte*>(data) + begin * strides[axis] * size_of(dtype);
  }
  return part;
}

Tensor Tensor::operator[](std::int64_t index) const {
  Tensor entry = slice(0, index, index + 1);
  entry.shape = without_first(shape);
  entry.strides = without_first(strides);
  return entry;
}

Tensor Tensor::transposed() const {
  if (rank() < 2) fail("transposed: expected two axes or more, got shape {}", to_string(shape));
  Tensor view = *this;
  std::swap(view.shape[rank() - 2], view.shape[rank() - 1]);
  std::swap(view.strides[rank() - 2], view.strides[rank() - 1]);
  return view;
}

}  // namespace moefuse
