// Specs from flat argument lists, in the order of the Python constructors' parameters.
#pragma once

#include <string>

#include "ffi/arguments.h"
#include "moefuse/spec.h"

namespace moefuse::python {

Routing read_routing(Arguments& arguments);
Activation read_activation(Arguments& arguments);
ExpertsSpec read_experts(Arguments& arguments);
LayerSpec read_layer(Arguments& arguments);
DType read_input_dtype(Arguments& arguments);

// A JSON list in that order.
std::string routing_json(const Routing& routing);

}  // namespace moefuse::python
