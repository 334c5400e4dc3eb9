// The planner and its two smallest operations, for the torch.compile back end.
#pragma once

#include "ffi/arguments.h"

namespace moefuse::python {

// Takes the number of nodes, then each one's fields. Returns a function that gives the plan's
// "groups", as JSON, or its "explanation".
TVMFFIAny make_plan(Arguments& arguments);
// As JSON: each pattern's name, with the times that it was fused and declined.
TVMFFIAny fusion_counts(Arguments& arguments);

TVMFFIAny make_activate(Arguments& arguments);
TVMFFIAny reduce(Arguments& arguments);

}  // namespace moefuse::python
