#pragma once

#include <array>
#include <span>
#include <string_view>

#include "moefuse/tensor.h"

namespace moefuse {

inline constexpr std::array kFloatTypes = {DType::kF32, DType::kF16, DType::kBF16};
inline constexpr std::array kIdTypes = {DType::kI32, DType::kI64};

// A tensor under the name that its caller knows it by. Each check throws `ArgumentError` or returns
// the argument for the next check, and allocates only to throw. `axes` spells the expected shape
// in letters, such as "[T, H]".
struct Argument {
  std::string_view name;
  const Tensor& tensor;

  const Argument& has_rank(int rank, std::string_view axes) const;
  const Argument& has_shape(const Dims& shape, std::string_view axes) const;
  const Argument& has_dtype(DType dtype) const;
  const Argument& has_dtype(std::span<const DType> choices) const;
  const Argument& has_dtype_of(const Argument& other) const;
  const Argument& is_on_device_of(const Argument& other) const;
  // One stride for each axis, adjacent elements along the last, and an aligned address.
  const Argument& has_rows() const;
  // Not null, unless there are no elements.
  const Argument& has_data() const;
  // No two rows share memory.
  const Argument& is_writable() const;
  const Argument& is_apart_from(const Argument& other) const;
};

// Rows of F32, F16 or BF16 in that shape, on the neighbour's device.
void check_floats(const Argument& values, const Dims& shape, std::string_view axes,
                  const Argument& neighbour);

// Whether two tensors of rank 1 or 2 share a byte. The answer is exact, so two column slices of
// one buffer do not overlap. Elements along the last axis must be adjacent.
bool overlaps(const Tensor& first, const Tensor& second);

// Whether both put every index at the same address.
bool same_view(const Tensor& first, const Tensor& second);

}  // namespace moefuse
