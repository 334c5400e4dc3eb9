// DLPack tensors as moefuse views. Nothing here allocates unless it throws.
#pragma once

#include <dlpack/dlpack.h>

#include <string_view>

#include "moefuse/tensor.h"

namespace moefuse::python {

// `name` is the Python argument's, for errors.
Tensor view_of(const DLTensor& tensor, std::string_view name);

// Integers that hold 4-bit values along the last axis, as bytes of `dtype`.
Tensor packed_view_of(const DLTensor& tensor, std::string_view name, DType dtype);

// A view with one row for each token: [B, S, N] becomes [B * S, N]. The leading axes must be those
// of `tokens`, which is the call's first tensor.
Tensor rows_of(const DLTensor& tensor, std::string_view name, const DLTensor& tokens);

// The same for one value for each token: [B, S] becomes [B * S].
Tensor entries_of(const DLTensor& tensor, std::string_view name, const DLTensor& tokens);

// 4-bit values and E8M0 scales come as uint8, which every framework has.
DLDataType dlpack_type_of(DType dtype);
// Such as "bfloat16".
DLDataType parse_dlpack_type(std::string_view name);

// The stream that the caller's framework has made current on `device`.
Stream current_stream(Device device);

}  // namespace moefuse::python
