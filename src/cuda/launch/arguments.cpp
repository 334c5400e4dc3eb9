#include "cuda/launch/arguments.h"

#include <array>
#include <bit>
#include <cstdint>

#include "cuda/launch/configs.h"
#include "cuda/runtime/device.h"

namespace moefuse::cuda {
namespace {

// Takes any row or column number to 0.
constexpr std::uint8_t kWholeAxisShift = 31;

std::uint8_t shift_for(std::int64_t side, std::int64_t blocks) {
  return blocks == 1 ? kWholeAxisShift : std::countr_zero(static_cast<std::uint64_t>(side));
}

// `boxed` are the weights that a tile loads: the projection's own, or gate's and up's together.
MatrixWeights matrix_weights(const Projection& projection, const Tensor& boxed, RowForm form,
                             bool in_boxes) {
  MatrixWeights matrix{};
  const Tensor stored = is_transposed(boxed) ? boxed.transposed() : projection.weights;
  if (in_boxes) {
    matrix.map = box_map(stored, is_transposed(boxed) ? kColumnBoxSide : kHalfRows, form);
  } else {
    const std::int64_t bytes = size_of(stored.dtype);
    matrix.bytes = {static_cast<const char*>(stored.data), stored.strides[0] * bytes,
                    stored.strides[1] * bytes};
  }
  if (const std::optional<Tensor>& scales = projection.scales) {
    matrix.scales = scales->data;
    matrix.scale_expert_stride = scales->strides[0];
    matrix.scale_row_stride = scales->strides[1];
    matrix.scale_row_shift = shift_for(projection.block.value().rows, scales->shape[1]);
    matrix.scale_column_shift = shift_for(projection.block.value().columns, scales->shape[2]);
  }
  if (const std::optional<Tensor>& bias = projection.bias) {
    matrix.bias = bias->data;
    matrix.bias_type = bias->dtype;
    matrix.bias_expert_stride = bias->strides[0];
    matrix.bias_stride = bias->strides[1];
  }
  if (projection.zero_points)
    matrix.zero_points = static_cast<const std::uint8_t*>(projection.zero_points->data);
  if (projection.global_scale) {
    matrix.global_scales = static_cast<const float*>(projection.global_scale->data);
    matrix.extra_expert_stride = projection.global_scale->strides[0];
  }
  if (form == RowForm::kFp8ForNibbles) {
    matrix.codes = static_cast<const char*>(stored.data);
    matrix.extra_expert_stride = stored.strides[0];
    matrix.codes_row_stride = static_cast<int>(stored.strides[1] / 16);
  }
  return matrix;
}

}  // namespace

Matrix matrix_of(const Tensor& tensor) {
  return {tensor.data, tensor.rank() == 2 ? tensor.strides[0] : 0, tensor.dtype};
}

Matrix matrix_of(const std::optional<Tensor>& tensor) {
  return tensor ? matrix_of(*tensor) : Matrix{};
}

bool has_aligned_rows(const Tensor& tensor, int bytes) {
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis) {
    const std::int64_t stride = tensor.strides[axis] * size_of(tensor.dtype);
    if (tensor.shape[axis] > 1 && (stride <= 0 || stride % bytes != 0)) return false;
  }
  return std::bit_cast<std::uintptr_t>(tensor.data) % bytes == 0;
}

TensorMapBytes box_map(const Tensor& tensor, int rows, RowForm form) {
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
  const std::array<std::uint32_t, 3> box = {static_cast<std::uint32_t>(step_bytes(form)),
                                            static_cast<std::uint32_t>(rows), 1};
  // Short rows of 4-bit weights seldom end on a line, and the excess would be read twice.
  const L2Fetch fetch = is_for_nibbles(form) ? L2Fetch::kLine : L2Fetch::kTwoLines;
  return std::bit_cast<TensorMapBytes>(
      make_tensor_map(tensor.device.index, tensor.data, sizes, strides, box, fetch));
}

BankWeights bank_weights(const Bank& bank, bool in_boxes) {
  const RowForm form = row_form(bank);
  // A box cannot skip elements of its first axis, so the kernel parts alternating columns itself.
  return {{matrix_weights(bank.gate, bank.interleaved.value_or(bank.gate).weights, form, in_boxes),
           matrix_weights(bank.up, bank.interleaved.value_or(bank.up).weights, form, in_boxes),
           matrix_weights(bank.down, bank.down.weights, form, in_boxes)}};
}

}  // namespace moefuse::cuda
