// A layer's small operations on their own. Arguments arrive validated, and not empty.
#pragma once

#include "math/activation.h"
#include "moefuse/tensor.h"

namespace moefuse::cuda {

void activate(const Tensor& gate, const Tensor& up, math::ActivationParams params,
              const Tensor& out, Stream stream);
void reduce(const Tensor& values, const Tensor& weights, const Tensor& out, Stream stream);
void gather(const Tensor& source, const Tensor& rows, const Tensor& out, Stream stream);
void quantize(const Tensor& x, const Tensor& codes, const Tensor& scales, Stream stream);
// Compiles and loads them all.
void warm_ops(int device);

}  // namespace moefuse::cuda
