// The text of moefuse/metal.h's shaders. Each takes its spec, if any, then the names of its dtypes.
#pragma once

#include "ffi/arguments.h"

namespace moefuse::python {

TVMFFIAny route_shader(Arguments& arguments);
TVMFFIAny activation_shader(Arguments& arguments);
TVMFFIAny reduce_shader(Arguments& arguments);

}  // namespace moefuse::python
