// ggml's tensors as the library's views.
#pragma once

#include <ggml.h>

#include <optional>

#include "moefuse/tensor.h"

namespace moefuse::llama {

std::optional<DType> dtype_of(ggml_type type);

// With four axes, the slowest first. The elements of a type that the library lacks become bytes.
Tensor view_of(const ggml_tensor& tensor);

}  // namespace moefuse::llama
