// Making and inspecting tensors. What is made is packed and on the CPU unless a device is named.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <vector>

#include "moefuse/tensor.h"
#include "reference/reference.h"

namespace moefuse::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// `values` are rounded to `dtype`, and repeated until the tensor is full. For E8M0 and the 4-bit
// types they are the bytes themselves.
Tensor make_tensor(DType dtype, const Dims& shape, const std::vector<double>& values);
Tensor zeros(DType dtype, const Dims& shape);
// Every byte is 0xFF: NaN in each floating-point type, and -1 in each integer one.
Tensor poisoned(DType dtype, const Dims& shape, Device device = {});
Tensor random_normal(DType dtype, const Dims& shape, unsigned seed, double deviation,
                     double mean = 0);

// Sets every element of a view on any device.
void fill(const Tensor& view, double value);
// The view of one element.
Tensor element(const Tensor& tensor, const Dims& index);

// A copy on `device` whose rows lie between poisoned margins, so that they are not adjacent, and
// are aligned no better than the margin.
struct Framed {
  Framed(const Tensor& source, Device device, std::int64_t margin);
  bool margins_are_intact() const;

  Tensor whole;
  Tensor view;
};

// These read from any device.
reference::Values values_of(const Tensor& tensor);
reference::Ids ids_of(const Tensor& tensor);
testing::AssertionResult same_bits(const Tensor& a, const Tensor& b);

}  // namespace moefuse::test
