#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/argument.h"

namespace moefuse {
namespace {

// `count` runs of `bytes`, from the lowest address up.
struct Rows {
  std::int64_t start;
  std::int64_t pitch;
  std::int64_t bytes;
  std::int64_t count;

  std::int64_t end() const { return start + (count - 1) * pitch + bytes; }

  bool meets(std::int64_t run_start, std::int64_t run_bytes) const {
    if (run_start >= end()) return false;
    const std::int64_t first_unfinished =
        run_start < start + bytes ? 0 : (run_start - start - bytes) / pitch + 1;
    return start + first_unfinished * pitch < run_start + run_bytes;
  }
};

Rows rows_of(const Tensor& tensor) {
  const std::int64_t element = size_of(tensor.dtype);
  const std::int64_t count = tensor.rank() == 2 ? tensor.shape[0] : 1;
  const std::int64_t pitch = count > 1 ? tensor.strides[0] * element : 0;
  const auto address = reinterpret_cast<std::intptr_t>(tensor.data);
  return {.start = address + std::min<std::int64_t>(0, (count - 1) * pitch),
          .pitch = std::abs(pitch),
          .bytes = tensor.shape[tensor.rank() - 1] * element,
          .count = count};
}

}  // namespace

bool overlaps(const Tensor& first, const Tensor& second) {
  const Rows a = rows_of(first);
  Rows b = rows_of(second);
  if (a.count == 0 || a.bytes == 0 || b.count == 0 || b.bytes == 0) return false;
  if (a.end() <= b.start || b.end() <= a.start) return false;
  if (a.pitch == b.pitch) {
    // Only the difference between two row numbers matters, so a's last row stands for them all.
    b.count += a.count - 1;
    return b.meets(a.end() - a.bytes, a.bytes);
  }
  for (std::int64_t row = 0; row < a.count; ++row) {
    if (b.meets(a.start + row * a.pitch, a.bytes)) return true;
  }
  return false;
}

bool same_view(const Tensor& first, const Tensor& second) {
  if (first.data != second.data || first.dtype != second.dtype || first.shape != second.shape) {
    return false;
  }
  for (int axis = 0; axis < first.rank(); ++axis) {
    if (first.shape[axis] > 1 && first.strides[axis] != second.strides[axis]) return false;
  }
  return true;
}

}  // namespace moefuse
