#pragma once

#include <ggml.h>

#include <vector>

#include "moefuse/graph.h"

namespace moefuse::llama {

// The planner's view of a graph: first what it reads from outside, then one node for each of
// ggml's.
std::vector<graph::Node> describe(const ggml_cgraph& source);

// Whether the planner has an op for it.
bool is_known_op(const ggml_tensor& tensor);

}  // namespace moefuse::llama
