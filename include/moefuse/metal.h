// Metal Shading Language text for the router, the activation and the weighted sum, for engines that
// have a Metal host. It is checked under emulation, and has not yet been compiled or run on Apple
// hardware. docs/metal.md gives each kernel's buffers and grid.
//
// Every dtype is F32, F16 or BF16. Each function throws `ArgumentError` for what it cannot express.
#pragma once

#include <string>

#include "moefuse/spec.h"
#include "moefuse/tensor.h"

namespace moefuse::metal {

/// Defines the kernel `moefuse_route`.
std::string route_shader(const Routing& routing, DType logits, bool has_selection_bias);

/// Defines the kernel `moefuse_activate`. The activation's kind must be `kSwiGlu`.
std::string activation_shader(const Activation& activation, DType gate, DType up, DType out);

/// Defines the kernel `moefuse_reduce`, which takes any k.
std::string reduce_shader(DType values, DType weights, DType out);

}  // namespace moefuse::metal
