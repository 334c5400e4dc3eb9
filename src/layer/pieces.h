// The activation and the weighted sum on their own, for graphs whose GEMMs stay with their host.
// Every tensor is F32, F16 or BF16, and the arithmetic is FP32.
#pragma once

#include "moefuse/spec.h"
#include "moefuse/tensor.h"

namespace moefuse {

// All are [T, I]. `out` may be `gate` or `up`, and must otherwise be apart from them.
void activate(const Tensor& gate, const Tensor& up, const Activation& activation, const Tensor& out,
              Stream stream = {});

// Adds `values` ([T, k, H]) times `weights` ([T, k]) in slot order. `out` is [T, H], apart from
// both.
void reduce(const Tensor& values, const Tensor& weights, const Tensor& out, Stream stream = {});

// The checks that those two begin with.
void validate_activate_call(const Tensor& gate, const Tensor& up, const Activation& activation,
                            const Tensor& out);
void validate_reduce_call(const Tensor& values, const Tensor& weights, const Tensor& out);

}  // namespace moefuse
