#include "cuda/launch/arguments.h"

#include <array>
#include <bit>
#include <cstdint>

#include "core/layout.h"
#include "cuda/launch/configs.h"
#include "cuda/runtime/device.h"

namespace moefuse::cuda {
namespace {

constexpr std::int64_t kRowAlignment = 16;

// Takes any row or column number to 0.
constexpr std::uint8_t kWholeAxisShift = 31;

// Which of a tensor's rows make one matrix: all, one of two runs, or one of two that alternate.
struct Part {
  int index = 0;
  int count = 1;
  bool alternates = false;

  // A lone row serves every part.
  Tensor of(const Tensor& tensor) const {
    if (tensor.shape[1] == 1) return tensor;
    const std::int64_t rows = tensor.shape[1] / count;
    const std::int64_t first = alternates ? index : index * rows;
    Tensor part = tensor.slice(1, first, first + rows);
    if (alternates) part.strides[1] *= count;
    return part;
  }
};

std::uint8_t shift_for(std::int64_t side, std::int64_t blocks) {
  return blocks == 1 ? kWholeAxisShift : std::countr_zero(static_cast<std::uint64_t>(side));
}

MatrixWeights matrix_weights(const Tensor& weights, const std::optional<Tensor>& scales,
                             const std::optional<ScaleBlock>& block,
                             const std::optional<Tensor>& bias, Part part, RowForm form) {
  MatrixWeights matrix{};
  // A box cannot skip elements of its first axis, so the kernel parts alternating columns itself.
  matrix.map =
      is_transposed(weights)
          ? box_map((part.alternates ? weights : part.of(weights)).transposed(), kColumnBoxSide)
          : box_map(part.of(weights), kHalfRows, form);
  if (scales && block) {
    const Tensor own = part.of(*scales);
    matrix.scales = own.data;
    matrix.scale_expert_stride = own.strides[0];
    matrix.scale_row_stride = own.strides[1];
    matrix.scale_row_shift = shift_for(block->rows, own.shape[1]);
    matrix.scale_column_shift = shift_for(block->columns, own.shape[2]);
  }
  if (bias) {
    const Tensor own = part.of(*bias);
    matrix.bias = matrix_of(own);
    matrix.bias_stride = static_cast<int>(own.strides[1]);
  }
  return matrix;
}

}  // namespace

Matrix matrix_of(const Tensor& tensor) {
  return {tensor.data, tensor.rank() == 2 ? tensor.strides[0] : 0, element_of(tensor.dtype)};
}

Matrix matrix_of(const std::optional<Tensor>& tensor) {
  return tensor ? matrix_of(*tensor) : Matrix{};
}

bool has_aligned_rows(const Tensor& tensor) {
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis) {
    const std::int64_t stride = tensor.strides[axis] * size_of(tensor.dtype);
    if (tensor.shape[axis] > 1 && (stride <= 0 || stride % kRowAlignment != 0)) return false;
  }
  return std::bit_cast<std::uintptr_t>(tensor.data) % kRowAlignment == 0;
}

TensorMapBytes box_map(const Tensor& tensor, int box_rows, RowForm form) {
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
                                            static_cast<std::uint32_t>(box_rows), 1};
  // Short rows of 4-bit weights seldom end on a line, and the excess would be read twice.
  const L2Fetch fetch = form == RowForm::kBf16ForNibbles ? L2Fetch::kLine : L2Fetch::kTwoLines;
  return std::bit_cast<TensorMapBytes>(
      make_tensor_map(tensor.device.index, tensor.data, sizes, strides, box, fetch));
}

BankWeights bank_weights(const ExpertsSpec& experts) {
  const RowForm form = row_form(experts);
  const int parts = experts.activation.has_gate() && !experts.up ? 2 : 1;
  const std::optional<ScaleBlock> block = gate_up_block(experts);
  const auto gate_up = [&](int part) {
    return matrix_weights(experts.gate_up, experts.gate_up_scale, block, experts.gate_up_bias,
                          {part, parts, experts.interleaved}, form);
  };
  return {{gate_up(0),
           experts.up
               ? matrix_weights(*experts.up, experts.up_scale, block, experts.up_bias, {}, form)
               : gate_up(parts - 1),
           matrix_weights(experts.down, experts.down_scale, down_block(experts), experts.down_bias,
                          {}, form)}};
}

}  // namespace moefuse::cuda
