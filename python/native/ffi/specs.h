// Specs from Python. One arrives as a number of fields, and then each field's name and value.
// Those of a spec inside it have names such as "routing.top_k".
#pragma once

#include "ffi/arguments.h"
#include "moefuse/spec.h"

namespace moefuse::python {

// For `Routing`, `Activation`, `ExpertsSpec` and `LayerSpec`.
template <typename Spec>
Spec read_spec(Arguments& arguments);

DType read_input_dtype(Arguments& arguments);
std::optional<ActivationFormat> read_activations(Arguments& arguments);

}  // namespace moefuse::python
