#include "tensors.h"

namespace moefuse::llama {

std::optional<DType> dtype_of(ggml_type type) {
  switch (type) {
    case GGML_TYPE_F32:
      return DType::kF32;
    case GGML_TYPE_F16:
      return DType::kF16;
    case GGML_TYPE_BF16:
      return DType::kBF16;
    case GGML_TYPE_I32:
      return DType::kI32;
    case GGML_TYPE_I64:
      return DType::kI64;
    case GGML_TYPE_Q8_0:
      return DType::kGgufQ8_0;
    case GGML_TYPE_Q4_0:
      return DType::kGgufQ4_0;
    case GGML_TYPE_Q4_K:
      return DType::kGgufQ4_K;
    case GGML_TYPE_Q5_K:
      return DType::kGgufQ5_K;
    case GGML_TYPE_Q6_K:
      return DType::kGgufQ6_K;
    case GGML_TYPE_MXFP4:
      return DType::kGgufMxfp4;
    default:
      return std::nullopt;
  }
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
