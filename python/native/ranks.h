// Layers that span ranks. Each function that makes a shard takes the rank and their number first.
#pragma once

#include "ffi/function.h"

namespace moefuse::python {

// As JSON: the first, and the end.
TVMFFIAny range_of_experts(Arguments& arguments);
// These return a function of a member's name and its arguments.
TVMFFIAny make_shard(Arguments& arguments);
TVMFFIAny make_expert_shard(Arguments& arguments);
TVMFFIAny read_shard(Arguments& arguments);
TVMFFIAny quantize_rows(Arguments& arguments);

}  // namespace moefuse::python
