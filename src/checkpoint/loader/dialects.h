// The steps of `take_matrix` that have files of their own.
#pragma once

#include "checkpoint/loader/matrix.h"

namespace moefuse::checkpoint {

inline constexpr int kWordBits = 32;

// Each sets the matrix's format and codes from the tensor `qweight`.
void take_awq_codes(const Module& module, const StoredTensor& qweight, Matrix& matrix);
void take_gptq_codes(const Module& module, const StoredTensor& qweight, bool are_bytes,
                     Matrix& matrix);

bool has_scales(const Module& module);
// Whether its scales, or a global one, show that it is NVFP4.
bool has_fp8_scales(const Module& module);
// For a matrix with codes. Gives the scheme that the scales fit, and takes those of the inputs.
Scheme take_scales(const Module& module, const Quantisation& quantisation, Matrix& matrix);

// Each is for a matrix with scales.
Plane awq_zero_points(const Module& module, const Matrix& matrix);
Plane gptq_zero_points(const Module& module, const Matrix& matrix, Packing packing);
Plane compressed_zero_points(const Module& module, const Matrix& matrix);

// Refuses a `g_idx` that scatters a group's columns, as GPTQ's desc_act does.
void require_groups_in_order(const Module& module, const Matrix& matrix);
// compressed-tensors repeats the shape in a tensor.
void check_recorded_shape(const Module& module, const MatrixShape& shape);
// Older GPTQ files give every matrix a bias.
void take_bias_of_zeros(const Module& module, const MatrixShape& shape);

}  // namespace moefuse::checkpoint
