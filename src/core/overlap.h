#pragma once

#include "moefuse/tensor.h"

namespace moefuse {

// Whether two tensors of rank 1 or 2 share a byte. The answer is exact, so two column slices of
// one buffer do not overlap. Elements along the last axis must be adjacent.
bool overlaps(const Tensor& first, const Tensor& second);

// Whether both put every index at the same address.
bool same_view(const Tensor& first, const Tensor& second);

}  // namespace moefuse
