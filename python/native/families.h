// The table of families, for Transformers models and for downloads. Both results are JSON.
#pragma once

#include "ffi/function.h"

namespace moefuse::python {

// (config as JSON, layer) -> what the layer computes, and its tensors' names inside the block.
TVMFFIAny describe_block(Arguments& arguments);
// (folder, layer) -> the safetensors files that the layer needs.
TVMFFIAny files_for_layer(Arguments& arguments);

}  // namespace moefuse::python
