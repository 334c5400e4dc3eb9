// Shapes, read from the last axis so that nothing depends on T or on a host's leading axes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "moefuse/graph.h"

namespace moefuse::graph {

// The size of a negative `axis`, which is 1 beyond the rank.
inline std::int64_t size_at(const Dims& shape, int axis) {
  return shape.rank() + axis >= 0 ? shape[shape.rank() + axis] : 1;
}

inline std::int64_t width_of(const Dims& shape) { return size_at(shape, -1); }

inline std::int64_t elements_of(const Dims& shape) {
  std::int64_t product = 1;
  for (const std::int64_t size : shape) product *= size;
  return product;
}

// A shape as [outer, extent, inner] around one axis.
struct Split {
  std::int64_t outer = 1;
  std::int64_t extent = 1;
  std::int64_t inner = 1;
  // Negative.
  int axis = -1;
};

inline Split split_at(const Dims& shape, int axis) {
  if (axis >= 0) axis -= shape.rank();
  Split split{.extent = size_at(shape, axis), .axis = axis};
  const int middle = shape.rank() + axis;
  for (int i = 0; i < middle; ++i) split.outer *= shape[i];
  for (int i = std::max(middle + 1, 0); i < shape.rank(); ++i) split.inner *= shape[i];
  return split;
}

// Whether `part` is `whole` with size 1 on the negative `axis`.
bool is_collapsed(const Dims& part, const Dims& whole, int axis);

// The same elements as `shape`, if that takes no copy and leaves each row's elements adjacent.
std::optional<Tensor> reshaped(const Tensor& tensor, const Dims& shape);

// Whether the spans from their first to their last bytes meet. Unknown addresses meet nothing.
bool may_overlap(const Tensor& first, const Tensor& second);

}  // namespace moefuse::graph
