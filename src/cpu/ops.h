// A layer's small operations on their own. Arguments arrive validated, and not empty.
#pragma once

#include "math/activation.h"
#include "moefuse/tensor.h"

namespace moefuse::cpu {

void activate(const Tensor& gate, const Tensor& up, math::ActivationParams params,
              const Tensor& out);
void reduce(const Tensor& values, const Tensor& weights, const Tensor& out);
void gather(const Tensor& source, const Tensor& rows, const Tensor& out);

}  // namespace moefuse::cpu
