// The library's tensors and specs as Python sees them, so that a loaded layer can be copied,
// pickled, or made a module.
#pragma once

#include "ffi/function.h"
#include "moefuse/spec.h"

namespace moefuse::python {

// The Python constructors' arguments as JSON, with each tensor given by a number. `tensor_of` takes
// that number.
TVMFFIAny arguments_of(const LayerSpec& spec);
TVMFFIAny tensor_of(const LayerSpec& spec, int number);

// A view of the same memory that does not keep it alive.
TVMFFIAny unowned_view(Arguments& arguments);

// A tensor's bytes in the order of its storage, and a tensor made from those.
TVMFFIAny tensor_bytes(Arguments& arguments);
TVMFFIAny tensor_from_bytes(Arguments& arguments);

}  // namespace moefuse::python
