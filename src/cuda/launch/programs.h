// From compile-time parameters to the source text of kernels. Only numbers ever reach that text.
#pragma once

#include "cuda/jit/jit.h"
#include "cuda/launch/configs.h"
#include "cuda/launch/target.h"

namespace moefuse::cuda {

Program layer_program(const KernelConfig& config, const Target& target);
Program route_program(const RouterConfig& config, const Target& target);
// One serves every shape, dtype and activation.
Program ops_program(const Target& target);

}  // namespace moefuse::cuda
