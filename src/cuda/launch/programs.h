// From compile-time parameters to the source text of kernels. Only numbers ever reach that text.
#pragma once

#include "cuda/jit/jit.h"
#include "cuda/kernels/params/config.h"

namespace moefuse::cuda {

// moefuse_layer. `patience` replaces that of sync.cuh, unless it is 0.
Program layer_program(const InputConfig& input, const RoutingConfig& routing,
                      const ExpertsConfig& experts, int patience);
// moefuse_route.
Program route_program(const RoutingConfig& routing);

}  // namespace moefuse::cuda
