// DLPack tensors as moefuse views. Nothing here allocates unless it throws.
#pragma once

#include <dlpack/dlpack.h>

#include <string_view>

#include "core/format.h"

namespace moefuse::python {

// `name` is the Python argument's, for errors.
Tensor view_of(const DLTensor& tensor, std::string_view name);

// Whether its codes come in integers, so that Python has to name it.
constexpr bool needs_name(const Format& format) {
  return is_gguf(format.code) || format.is_held_in("U8") || format.is_held_in("I8");
}

const Format& format_named(std::string_view format, std::string_view held_in,
                           std::string_view name);

// Integers that hold codes along the last axis, as the dtype of those codes.
Tensor packed_view_of(const DLTensor& tensor, std::string_view name, std::string_view format);

// A view with one row for each token: [B, S, N] becomes [B * S, N]. The leading axes must be those
// of `tokens`, which is the call's first tensor.
Tensor rows_of(const DLTensor& tensor, std::string_view name, const DLTensor& tokens);

// The same for one value for each token: [B, S] becomes [B * S].
Tensor entries_of(const DLTensor& tensor, std::string_view name, const DLTensor& tokens);

// Codes and E8M0 scales come as plain bytes, which every framework has.
DLDataType dlpack_type_of(DType dtype);
// Such as "bfloat16".
DLDataType parse_dlpack_type(std::string_view name);

// The stream that the caller's framework has made current on `device`.
Stream current_stream(Device device);

}  // namespace moefuse::python
