#include "tensors.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>

namespace moefuse::llama {
namespace {

// The library names its GGUF formats as ggml does, so a new one needs no line here.
std::optional<DType> gguf_dtype_of(ggml_type type) {
  if (!ggml_is_quantized(type)) return std::nullopt;
  std::string name = std::string("gguf_") + ggml_type_name(type);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  for (std::size_t row = 0; row < std::size(detail::kDTypes); ++row) {
    const auto dtype = static_cast<DType>(row);
    if (to_string(dtype) == name && values_per_element(dtype) == ggml_blck_size(type) &&
        size_of(dtype) == static_cast<std::int64_t>(ggml_type_size(type))) {
      return dtype;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<DType> dtype_of(ggml_type type) {
  static const auto table = [] {
    std::array<std::optional<DType>, GGML_TYPE_COUNT> dtypes;
    for (int i = 0; i < GGML_TYPE_COUNT; ++i) dtypes[i] = gguf_dtype_of(static_cast<ggml_type>(i));
    dtypes[GGML_TYPE_F32] = DType::kF32;
    dtypes[GGML_TYPE_F16] = DType::kF16;
    dtypes[GGML_TYPE_BF16] = DType::kBF16;
    dtypes[GGML_TYPE_I32] = DType::kI32;
    dtypes[GGML_TYPE_I64] = DType::kI64;
    return dtypes;
  }();
  return table.at(type);
}

Tensor view_of(const ggml_tensor& tensor) {
  const std::optional<DType> dtype = dtype_of(tensor.type);
  const std::int64_t* sizes = tensor.ne;
  const std::int64_t width = dtype
                                 ? sizes[0] / values_per_element(*dtype)
                                 : static_cast<std::int64_t>(ggml_row_size(tensor.type, sizes[0]));
  Tensor view = Tensor::view(tensor.data, dtype.value_or(DType::kF8E8M0),
                             {sizes[3], sizes[2], sizes[1], width});
  for (int axis = dtype ? 0 : 1; axis < GGML_MAX_DIMS; ++axis) {
    view.strides[GGML_MAX_DIMS - 1 - axis] =
        static_cast<std::int64_t>(tensor.nb[axis]) / size_of(view.dtype);
  }
  return view;
}

}  // namespace moefuse::llama
