// The router's case table and its float64 oracle, for `python -m moefuse.selftest`.
#pragma once

#include "ffi/arguments.h"

namespace moefuse::python {

// As JSON: the "known" cases and the "random" ones.
TVMFFIAny route_cases(Arguments& arguments);
// Takes a routing, then logits, selection bias and ids on the CPU. Returns JSON: the "fault" in
// the ids, or else float64's "weights" for them.
TVMFFIAny judge_route(Arguments& arguments);

}  // namespace moefuse::python
