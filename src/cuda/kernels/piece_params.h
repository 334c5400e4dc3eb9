// The arguments of the kernels that run the activation and the weighted sum on their own.
#pragma once

#include "cuda/kernels/params.h"

namespace moefuse::cuda {

// A block writes runs of this many adjacent elements, one for each thread.
constexpr int kPieceThreads = 256;

struct PieceOutput {
  Matrix matrix;
  int64_t rows;
  int width;
  int runs_per_row;
};

struct ActivateParams {
  Matrix gate;
  Matrix up;
  PieceOutput out;
  math::ActivationParams activation;
};

struct ReduceParams {
  // Each token's first slot.
  Matrix values;
  Matrix weights;
  PieceOutput out;
  int64_t slot_stride;
  int slots;
};

}  // namespace moefuse::cuda
