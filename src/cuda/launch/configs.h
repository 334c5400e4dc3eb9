// From a spec to its kernels' compile-time parameters. These need shapes alone, and no GPU.
#pragma once

#include <optional>

#include "cuda/kernels/params/config.h"
#include "moefuse/spec.h"

namespace moefuse::cuda {

Element element_of(DType dtype);
RowForm row_form(const ExpertsSpec& experts);

// For a choice made from logits of dtype `logits`.
RoutingConfig routing_config(const Routing& routing, Logits logits, bool has_selection_bias);
// For ids and weights from the caller.
RoutingConfig given_routing_config(int num_experts, int top_k);
ExpertsConfig experts_config(const LayerSpec& spec);

}  // namespace moefuse::cuda
