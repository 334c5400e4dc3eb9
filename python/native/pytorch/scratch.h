// Takes calls' GPU scratch memory from PyTorch's caching allocator, which sees it, uses it again,
// and in a capture takes it from the graph's pool.
#pragma once

#include "ffi/function.h"

namespace moefuse::python {

// Takes the addresses of the four functions that _torch/private.py names.
TVMFFIAny use_pytorch_scratch(Arguments& arguments);

// Whether this thread's calls are on PyTorch's current stream, as they are unless it says
// otherwise.
TVMFFIAny set_on_pytorch_stream(Arguments& arguments);

}  // namespace moefuse::python
