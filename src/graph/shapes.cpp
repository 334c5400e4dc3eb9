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

}  // namespace

Split split_at(const Dims& shape, int axis) {
  Split split{.axis = axis < 0 ? axis : axis - shape.rank()};
  const int middle = shape.rank() + split.axis;
  for (int i = 0; i < shape.rank(); ++i) {
    (i < middle ? split.outer : i == middle ? split.extent : split.inner) *= shape[i];
  }
  return split;
}

bool is_collapsed(const Dims& part, const Dims& whole, int axis) {
  if (whole.rank() + axis < 0) return false;
  Dims expected = whole;
  expected[whole.rank() + axis] = 1;
  return part == expected;
}

std::optional<Tensor> reshaped(const Tensor& tensor, const Dims& shape) {
  Tensor view = tensor;
  view.shape = view.strides = shape;
  const bool is_empty = elements_of(shape) == 0;
  // `left` evenly spaced entries, `stride` apart, have been taken from the source and not yet used.
  std::int64_t left = 1;
  std::int64_t stride = 1;
  int source_axis = tensor.rank();
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    while (!is_empty && left % shape[axis] != 0) {
      const std::int64_t size = tensor.shape[--source_axis];
      if (size == 1) continue;
      if (left == 1) stride = tensor.strides[source_axis];
      if (tensor.strides[source_axis] != stride * left) return std::nullopt;
      left *= size;
    }
    view.strides[axis] = stride;
    stride *= shape[axis];
    if (!is_empty) left /= shape[axis];
  }
  if (width_of(view.strides) != 1) return std::nullopt;
  return view;
}

bool may_overlap(const Tensor& first, const Tensor& second) {
  if (first.data == nullptr || second.data == nullptr) return false;
  const auto [first_begin, first_end] = byte_span(first);
  const auto [second_begin, second_end] = byte_span(second);
  return first_begin < second_end && second_begin < first_end && elements_of(first.shape) > 0 &&
         elements_of(second.shape) > 0;
}

}  // namespace moefuse::graph
