// From a spec to the source text of its kernels. Only numbers ever reach that text.
#pragma once

#include <optional>

#include "cuda/jit.h"
#include "cuda/kernels/params.h"
#include "moefuse/spec.h"

namespace moefuse::cuda {

Element element_of(DType dtype);

// For a choice made from logits of dtype `logits`.
RoutingConfig routing_config(const Routing& routing, DType logits, bool has_selection_bias);
// For ids and weights from the caller.
RoutingConfig given_routing_config(int num_experts, int top_k);
ExpertsConfig experts_config(const ExpertsSpec& routed, const std::optional<ExpertsSpec>& shared);

// The moefuse_prepare_* kernels.
Program prepare_program(const InputConfig& input);
// moefuse_route.
Program route_program(const RoutingConfig& routing);
// moefuse_experts.
Program experts_program(const RoutingConfig& routing, const ExpertsConfig& experts);

}  // namespace moefuse::cuda
