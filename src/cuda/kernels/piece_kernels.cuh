// The activation and the weighted sum on their own, with one thread for each output.
#pragma once

#include "cuda/kernels/numbers.cuh"
#include "cuda/kernels/piece_params.h"
#include "cuda/kernels/sync.cuh"

namespace moefuse::cuda {

// The matrix from one element on, so that offsets may pass 32 bits.
MOEFUSE_INLINE Matrix advanced(Matrix matrix, int64_t row, int64_t column = 0) {
  matrix.data = static_cast<char*>(matrix.data) +
                (row * matrix.row_stride + column) * bytes_of(matrix.element);
  return matrix;
}

template <typename Compute>
MOEFUSE_INLINE void for_each_output(const PieceOutput& out, Compute compute) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  for (int64_t run = blockIdx.x; run < out.rows * out.runs_per_row; run += gridDim.x) {
    const int64_t row = run / out.runs_per_row;
    const int64_t column = (run - row * out.runs_per_row) * kPieceThreads + threadIdx.x;
    if (column >= out.width) continue;
    const float value = compute(row, static_cast<int>(column));
    void* const address = advanced(out.matrix, row, column).data;
    if (out.matrix.element == Element::kF32) {
      *static_cast<float*>(address) = value;
    } else {
      *static_cast<uint16_t*>(address) = narrow_pair(value, 0.0F, out.matrix.element);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kPieceThreads)
    moefuse_activate(const __grid_constant__ ActivateParams params) {
  for_each_output(params.out, [&](int64_t row, int column) {
    return math::activate(load_float(advanced(params.gate, row), 0, column),
                          load_float(advanced(params.up, row), 0, column), params.activation);
  });
}

extern "C" __global__ void __launch_bounds__(kPieceThreads)
    moefuse_reduce(const __grid_constant__ ReduceParams params) {
  for_each_output(params.out, [&](int64_t row, int column) {
    const Matrix weights = advanced(params.weights, row);
    float sum = 0.0F;
    for (int slot = 0; slot < params.slots; ++slot) {
      const Matrix values = advanced(params.values, row, slot * params.slot_stride);
      sum = fmaf(load_float(weights, 0, slot), load_float(values, 0, column), sum);
    }
    return sum;
  });
}

}  // namespace moefuse::cuda
