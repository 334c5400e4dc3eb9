// The arguments of the kernels that run one of a layer's small operations on its own.
#pragma once

#include "cuda/kernels/params/config.h"

namespace moefuse::cuda {

// A block writes runs of this many adjacent elements, one for each thread.
constexpr int kOpThreads = 256;

struct OpOutput {
  Matrix matrix;
  int64_t rows;
  int width;
  int runs_per_row;
};

struct ActivateParams {
  Matrix gate;
  Matrix up;
  OpOutput out;
  math::ActivationParams activation;
};

struct ReduceParams {
  // Each token's first slot.
  Matrix values;
  Matrix weights;
  OpOutput out;
  int64_t slot_stride;
  int slots;
};

// A block of this kernel takes one row.
struct GatherParams {
  const char* source;
  int64_t source_pitch;
  const int32_t* rows;
  int64_t rows_stride;
  char* out;
  int row_bytes;
};

struct QuantizeParams {
  Matrix x;
  Matrix codes;
  Matrix scales;
  int64_t rows;
  int width;
  bool x_is_aligned;
};

}  // namespace moefuse::cuda
