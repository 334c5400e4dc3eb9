#include "graph/shapes.h"

#include <bit>
#include <utility>

namespace moefuse::graph {
namespace {

std::pair<std::intptr_t, std::intptr_t> byte_span(const Tensor& tensor) {
  const std::int64_t element = size_of(tensor.dtype);
  auto begin = std::bit_cast<std::intptr_t>(tensor.data);
  std::intptr_t end = begin + element;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * element;
    (reach < 0 ? begin : end) += reach;
  }
  return {begin, end};
}

// Most axes are taken whole, and need no division.
bool divides(std::int64_t size, std::int64_t count) {
  return size == count || (size < count && count % size == 0);
}

}  // namespace

bool is_collapsed(const Dims& part, const Dims& whole, int axis) {
  if (whole.rank() + axis < 0) return false;
  Dims expected = whole;
  expected[whole.rank() + axis] = 1;
  return part == expected;
}

std::optional<Tensor> reshaped(const Tensor& tensor, const Dims& shape) {
  Dims strides = shape;
  const bool is_empty = elements_of(shape) == 0;
  // `left` evenly spaced entries, `stride` apart, have been taken from the source and not yet used.
  std::int64_t left = 1;
  std::int64_t stride = 1;
  int source_axis = tensor.rank();
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    while (!is_empty && !divides(shape[axis], left)) {
      const std::int64_t size = tensor.shape[--source_axis];
      if (size == 1) continue;
      if (left == 1) stride = tensor.strides[source_axis];
      if (tensor.strides[source_axis] != stride * left) return std::nullopt;
      left *= size;
    }
    strides[axis] = stride;
    stride *= shape[axis];
    if (!is_empty) left = left == shape[axis] ? 1 : left / shape[axis];
  }
  if (width_of(strides) != 1) return std::nullopt;
  return Tensor{tensor.data, tensor.dtype, tensor.device, shape, strides, tensor.owner};
}

bool may_overlap(const Tensor& first, const Tensor& second) {
  if (first.data == nullptr || second.data == nullptr) return false;
  const auto [first_begin, first_end] = byte_span(first);
  const auto [second_begin, second_end] = byte_span(second);
  return first_begin < second_end && second_begin < first_end && elements_of(first.shape) > 0 &&
         elements_of(second.shape) > 0;
}

}  // namespace moefuse::graph
