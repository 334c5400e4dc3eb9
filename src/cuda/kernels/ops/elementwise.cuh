// A layer's small operations on their own: the activation, the weighted sum, the gather and
// quantisation.
#pragma once

#include "cuda/kernels/formats/numbers.cuh"
#include "cuda/kernels/formats/rows.cuh"
#include "cuda/kernels/params/ops.h"
#include "cuda/kernels/ptx/sync.cuh"

namespace moefuse::cuda {

// The matrix from one element on, so that offsets may pass 32 bits.
MOEFUSE_INLINE Matrix advanced(Matrix matrix, int64_t row, int64_t column = 0) {
  matrix.data =
      static_cast<char*>(matrix.data) + (row * matrix.row_stride + column) * bytes_of(matrix.dtype);
  return matrix;
}

// One thread for each.
template <typename Compute>
MOEFUSE_INLINE void for_each_output(const OpOutput& out, Compute compute) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  for (int64_t run = blockIdx.x; run < out.rows * out.runs_per_row; run += gridDim.x) {
    const int64_t row = run / out.runs_per_row;
    const int64_t column = (run - row * out.runs_per_row) * kOpThreads + threadIdx.x;
    if (column >= out.width) continue;
    const float value = compute(row, static_cast<int>(column));
    void* const address = advanced(out.matrix, row, column).data;
    if (out.matrix.dtype == DType::kF32) {
      *static_cast<float*>(address) = value;
    } else {
      *static_cast<uint16_t*>(address) = narrow_pair(value, 0.0F, out.matrix.dtype);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kOpThreads)
    moefuse_activate(const __grid_constant__ ActivateParams params) {
  for_each_output(params.out, [&](int64_t row, int column) {
    return math::activate(load_float(advanced(params.gate, row), 0, column),
                          load_float(advanced(params.up, row), 0, column), params.activation);
  });
}

// Without the second bound, ptxas spills to fit eight blocks on a multiprocessor.
extern "C" __global__ void __launch_bounds__(kOpThreads, 4)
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

extern "C" __global__ void __launch_bounds__(kOpThreads)
    moefuse_gather(const __grid_constant__ GatherParams params) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int64_t row = params.rows[blockIdx.x * params.rows_stride];
  const auto* source = reinterpret_cast<const uint4*>(params.source + row * params.source_pitch);
  auto* out = reinterpret_cast<uint4*>(params.out + int64_t{params.row_bytes} * blockIdx.x);
  for (int vector = threadIdx.x; vector < params.row_bytes / sizeof(uint4); vector += kOpThreads) {
    out[vector] = row < 0 ? uint4{} : source[vector];
  }
}

template <DType kType>
MOEFUSE_INLINE void quantize_rows(const QuantizeParams& params) {
  using Values = Packed<kType, kValuesPerLane>;
  for (int64_t row = blockIdx.x; row < params.rows; row += gridDim.x) {
    for (int first = 0; first < params.width; first += kOpThreads * kValuesPerLane) {
      const int column = first + threadIdx.x * kValuesPerLane;
      const char* address = static_cast<char*>(advanced(params.x, row, column).data);
      Values values = {};
      if (column < params.width) {
        values = params.x_is_aligned ? Values::template load<true>(address)
                                     : Values::template load<false>(address);
      }
      const int group = column / kGroupValues;
      store_fp8_group<RowForm::kFp8>(
          values,
          {static_cast<uint4*>(advanced(params.codes, row, group * kGroupValues).data),
           static_cast<float*>(advanced(params.scales, row, group).data)},
          column < params.width);
    }
  }
}

// Only Hopper has FP8 tokens.
extern "C" __global__ void __launch_bounds__(kOpThreads)
    moefuse_quantize(const __grid_constant__ QuantizeParams params) {
  if constexpr (!kIsHopper) return;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (params.x.dtype == DType::kBF16) return quantize_rows<DType::kBF16>(params);
  if (params.x.dtype == DType::kF16) return quantize_rows<DType::kF16>(params);
  quantize_rows<DType::kF32>(params);
}

}  // namespace moefuse::cuda
