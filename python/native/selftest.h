// The router's case table and its float64 oracle, for the self-test and for gradients.
#pragma once

#include "ffi/arguments.h"

namespace moefuse::python {

// As JSON: the "known" cases and the "random" ones.
TVMFFIAny route_cases(Arguments& arguments);
// Takes a routing, then logits, selection bias and ids on the CPU. Returns JSON: the "fault" in
// the ids, or else float64's "weights" for them.
TVMFFIAny judge_route(Arguments& arguments);
// Takes a format's name and the dtype that holds it, such as "U8". Returns JSON: the values of
// the bytes from 0 to 255.
TVMFFIAny values_of_bytes(Arguments& arguments);

}  // namespace moefuse::python
