// The activation and the weighted sum on their own. Arguments arrive validated, and not empty.
#pragma once

#include "cuda/jit.h"
#include "math/activation.h"
#include "moefuse/tensor.h"

namespace moefuse::cuda {

void activate(const Tensor& gate, const Tensor& up, math::ActivationParams params,
              const Tensor& out, Stream stream);
void reduce(const Tensor& values, const Tensor& weights, const Tensor& out, Stream stream);

// One program serves every shape, dtype and activation.
Program pieces_program();

}  // namespace moefuse::cuda
