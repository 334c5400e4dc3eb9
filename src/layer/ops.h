// A layer's small operations on their own, for graphs whose GEMMs stay with their host, and for
// layers that span ranks. The values are F32, F16 or BF16, and the arithmetic is FP32.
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

// Row i of `out`, which is packed, becomes row `rows[i]` of `source`, or zeros where that I32 is
// negative. All rows start on multiples of 16 bytes. Nothing is checked.
void gather(const Tensor& source, const Tensor& rows, const Tensor& out, Stream stream = {});

// The checks that the first two begin with.
void validate_activate_call(const Tensor& gate, const Tensor& up, const Activation& activation,
                            const Tensor& out);
void validate_reduce_call(const Tensor& values, const Tensor& weights, const Tensor& out);

}  // namespace moefuse
