#include "cuda/arguments.h"

#include <array>
#include <bit>
#include <cstdint>

#include "cuda/device.h"
#include "cuda/programs.h"

namespace moefuse::cuda {
namespace {

constexpr std::int64_t kRowAlignment = 16;

ProjectionWeights projection(const Tensor& weights, const Tensor& scales,
                             const std::optional<Tensor>& bias) {
  return {.map = box_map(weights, kBlock),
          .scales = static_cast<const float*>(scales.data),
          .scale_expert_stride = scales.strides[0],
          .scale_row_stride = scales.strides[1],
          .bias = matrix_of(bias)};
}

}  // namespace

Matrix matrix_of(const Tensor& tensor) {
  return {tensor.data, tensor.rank() == 2 ? tensor.strides[0] : 0, element_of(tensor.dtype)};
}

Matrix matrix_of(const std::optional<Tensor>& tensor) {
  return tensor ? matrix_of(*tensor) : Matrix{};
}

const float* floats_of(const std::optional<Tensor>& tensor) {
  return tensor ? static_cast<const float*>(tensor->data) : nullptr;
}

bool has_aligned_rows(const Tensor& tensor) {
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis) {
    const std::int64_t stride = tensor.strides[axis] * size_of(tensor.dtype);
    if (tensor.shape[axis] > 1 && (stride <= 0 || stride % kRowAlignment != 0)) return false;
  }
  return std::bit_cast<std::uintptr_t>(tensor.data) % kRowAlignment == 0;
}

TensorMapBytes box_map(const Tensor& tensor, int box_rows) {
  const int last = tensor.rank() - 1;
  const std::int64_t element = size_of(tensor.dtype);
  std::array<std::uint64_t, 3> sizes = {static_cast<std::uint64_t>(tensor.shape[last] * element)};
  std::array<std::uint64_t, 2> strides{};
  for (int i = 0; i < 2; ++i) {
    const int axis = last - 1 - i;
    sizes[i + 1] = axis < 0 ? 1 : tensor.shape[axis];
    // An axis of one entry may have any stride, and the driver wants a sensible one.
    const std::uint64_t packed = i == 0 ? sizes[0] : strides[0] * sizes[1];
    strides[i] = sizes[i + 1] == 1 ? packed : tensor.strides[axis] * element;
  }
  const std::array<std::uint32_t, 3> box = {kBlock, static_cast<std::uint32_t>(box_rows), 1};
  return std::bit_cast<TensorMapBytes>(
      make_tensor_map(tensor.device.index, tensor.data, sizes, strides, box));
}

BankWeights bank_weights(const ExpertsSpec& experts) {
  return {projection(experts.gate_up, experts.gate_up_scale.value(), experts.gate_up_bias),
          projection(experts.down, experts.down_scale.value(), experts.down_bias)};
}

}  // namespace moefuse::cuda
