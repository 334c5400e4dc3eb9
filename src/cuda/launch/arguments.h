// Tensors in the forms that kernels take.
#pragma once

#include <optional>

#include "core/parts.h"
#include "cuda/kernels/params/arguments.h"

namespace moefuse::cuda {

// A tensor of rank 2, or of rank 1 as one row.
Matrix matrix_of(const Tensor& tensor);
Matrix matrix_of(const std::optional<Tensor>& tensor);

// Whether every row starts on a multiple of `bytes`, and so can be read that many at a time.
bool has_aligned_rows(const Tensor& tensor, int bytes = 16);

// Aligned rows of rank 2 or 3, to be read in boxes of `box_rows` rows by what one step of `form`
// takes.
TensorMapBytes box_map(const Tensor& tensor, int rows, RowForm form = RowForm::kBf16);

BankWeights bank_weights(const Bank& bank, bool in_boxes);

}  // namespace moefuse::cuda
