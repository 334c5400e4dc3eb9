// A layer's small operations on their own. Arguments arrive validated, and not empty.
#pragma once

#include "math/activation.h"
#include "moefuse/spec.h"

namespace moefuse::cpu {

void activate(const Tensor& gate, const Tensor& up, math::ActivationParams params,
              const Tensor& out);
void reduce(const Tensor& values, const Tensor& weights, const Tensor& out);
void gather(const Tensor& source, const Tensor& rows, const Tensor& out);

// One gate or up value lies `step` after the one before: 1, or 2 if they are interleaved.
void activate_row(const Activation& activation, const float* gates, const float* ups,
                  std::size_t step, std::span<float> hidden);

}  // namespace moefuse::cpu
