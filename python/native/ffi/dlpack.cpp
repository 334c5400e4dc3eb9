#include "ffi/dlpack.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>

#include "core/argument.h"
#include "core/fail.h"
#include "ffi/function.h"

namespace moefuse::python {
namespace {

struct KnownDType {
  std::uint8_t code;
  std::uint8_t bits;
  DType dtype;
};

constexpr std::array<KnownDType, 9> kDTypes = {{{kDLBfloat, 16, DType::kBF16},
                                                {kDLFloat, 16, DType::kF16},
                                                {kDLFloat, 32, DType::kF32},
                                                {kDLFloat8_e4m3fn, 8, DType::kF8E4M3},
                                                {kDLFloat8_e8m0fnu, 8, DType::kF8E8M0},
                                                {kDLFloat4_e2m1fn, 4, DType::kF4E2M1x2},
                                                {kDLInt, 32, DType::kI32},
                                                {kDLInt, 64, DType::kI64},
                                                {kDLBool, 8, DType::kBool}}};

std::string name_of(DLDataType dtype) {
  TVMFFIAny text{};
  check(TVMFFIDataTypeToString(&dtype, &text));
  std::string name(Arguments({&text, 1}).text("dtype"));
  if (text.type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(text.v_ptr);
  return name;
}

DType dtype_of(DLDataType dtype, std::string_view name) {
  for (const KnownDType& known : kDTypes) {
    if (dtype.code == known.code && dtype.bits == known.bits &&
        dtype.lanes == values_per_element(known.dtype)) {
      return known.dtype;
    }
  }
  if ((dtype.code == kDLInt || dtype.code == kDLUInt) &&
      (name == "gate_up" || name == "up" || name == "down")) {
    fail("{}: expected floating-point weights, or a format for quantised ones, got {}", name,
         name_of(dtype));
  }
  if (name == "skip") fail("skip: expected dtype bool, got {}", name_of(dtype));
  fail("{}: expected float32, float16, bfloat16, float8_e4m3fn, int32 or int64, got {}", name,
       name_of(dtype));
}

Device device_of(DLDevice device, std::string_view name) {
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  fail("{}: expected a tensor on the CPU or a CUDA device, got DLPack device type {}", name,
       static_cast<int>(device.device_type));
}

Dims shape_of(const DLTensor& tensor, std::string_view name) {
  if (tensor.ndim > Dims::kMaxRank) {
    fail("{}: expected at most {} axes, got {}", name, Dims::kMaxRank, tensor.ndim);
  }
  return Dims(std::span(tensor.shape, static_cast<std::size_t>(tensor.ndim)));
}

Tensor merge_leading_axes(const Tensor& tensor, std::string_view name) {
  const int last = tensor.rank() - 1;
  Tensor rows = tensor;
  rows.shape = {1, tensor.shape[last]};
  rows.strides = {tensor.shape[last], tensor.strides[last]};
  for (int axis = last - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (rows.shape[0] == 1) {
      rows.strides[0] = tensor.strides[axis];
    } else if (tensor.strides[axis] != rows.shape[0] * rows.strides[0]) {
      fail("{}: expected evenly spaced rows, as a contiguous copy has, got shape {} and strides {}",
           name, to_string(tensor.shape), to_string(tensor.strides));
    }
    rows.shape[0] *= tensor.shape[axis];
  }
  return rows;
}

Tensor blocks_view_of(const DLTensor& tensor, std::string_view name, const Format& format) {
  if (tensor.dtype.code != kDLUInt || tensor.dtype.bits != 8 || tensor.dtype.lanes != 1) {
    fail("{}: expected {} blocks in uint8, got {}", name, format.name, name_of(tensor.dtype));
  }
  DLTensor known = tensor;
  known.dtype.code = kDLFloat8_e4m3fn;
  const Tensor bytes = view_of(known, name);
  Argument{name, bytes}.has_rank(3, "[E, rows, bytes]").has_rows();
  Tensor blocks = bytes;
  blocks.dtype = format.code;
  for (std::int64_t* count : {&blocks.strides[0], &blocks.strides[1], &blocks.shape[2]}) {
    if (*count % size_of(format.code) != 0) {
      fail("{}: expected rows of whole {} blocks of {} bytes, got shape {} and strides {}", name,
           format.name, size_of(format.code), to_string(bytes.shape), to_string(bytes.strides));
    }
    *count /= size_of(format.code);
  }
  return blocks;
}

}  // namespace

Tensor view_of(const DLTensor& tensor, std::string_view name) {
  Tensor view = Tensor::view(static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                             dtype_of(tensor.dtype, name), shape_of(tensor, name),
                             device_of(tensor.device, name));
  if (view.num_elements() == 0) return view;
  // Frameworks put anything in the strides that are never used, so those stay packed.
  for (int axis = 0; tensor.strides != nullptr && axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1) view.strides[axis] = tensor.strides[axis];
  }
  return view;
}

const Format& format_named(std::string_view format, std::string_view held_in,
                           std::string_view name) {
  int bits = 0;
  for (const Format& row : kFormats) {
    if (row.name != format) continue;
    if (row.is_held_in(held_in)) return row;
    bits = row.bits();
  }
  fail("{}: expected {}-bit {} values packed in uint8, int8 or int32, got {}", name, bits, format,
       held_in);
}

Tensor packed_view_of(const DLTensor& tensor, std::string_view name, std::string_view format) {
  for (const Format& row : kFormats) {
    if (row.name == format && is_gguf(row.code)) return blocks_view_of(tensor, name, row);
  }
  const DLDataType stored = tensor.dtype;
  if (stored.code == kDLFloat4_e2m1fn && format.ends_with("fp4")) return view_of(tensor, name);
  const bool is_integer = (stored.code == kDLInt || stored.code == kDLUInt) && stored.lanes == 1;
  const char sign = stored.code == kDLUInt && stored.bits == 8 ? 'U' : 'I';
  const DType code =
      format_named(format, is_integer ? fmt::format("{}{}", sign, stored.bits) : name_of(stored),
                   name)
          .code;
  // Any known dtype of the same size gives the address, the shape and the strides.
  DLTensor known = tensor;
  known.dtype.code = stored.bits == 8 ? kDLFloat8_e4m3fn : kDLInt;
  Tensor view = view_of(known, name);
  Argument{name, view}.has_rows();
  const std::int64_t bytes = size_of(view.dtype);
  for (int axis = 0; axis < view.rank(); ++axis) {
    (axis + 1 < view.rank() ? view.strides : view.shape)[axis] *= bytes;
  }
  view.dtype = code;
  return view;
}

Tensor rows_of(const DLTensor& tensor, std::string_view name, const DLTensor& tokens) {
  Tensor view = view_of(tensor, name);
  if (tokens.ndim <= 2) return view;
  if (tensor.ndim != tokens.ndim ||
      !std::equal(tokens.shape, tokens.shape + tokens.ndim - 1, tensor.shape)) {
    fail("{}: expected the leading axes of {}, got shape {}", name,
         to_string(shape_of(tokens, name)), to_string(view.shape));
  }
  return merge_leading_axes(view, name);
}

Tensor entries_of(const DLTensor& tensor, std::string_view name, const DLTensor& tokens) {
  Tensor view = view_of(tensor, name);
  if (tokens.ndim <= 2) return view;
  if (!std::equal(tokens.shape, tokens.shape + tokens.ndim - 1, view.shape.begin(),
                  view.shape.end())) {
    fail("{}: expected the leading axes of {}, got shape {}", name,
         to_string(shape_of(tokens, name)), to_string(view.shape));
  }
  if (!view.is_packed()) {
    fail("{}: expected a contiguous tensor, got shape {} and strides {}", name,
         to_string(view.shape), to_string(view.strides));
  }
  return Tensor::view(view.data, view.dtype, {view.num_elements()}, view.device);
}

DLDataType dlpack_type_of(DType dtype) {
  if (dtype == DType::kF8E8M0) return {kDLUInt, 8, 1};
  if (const Format* format = find_format(dtype); format != nullptr && needs_name(*format)) {
    return {static_cast<std::uint8_t>(format->is_held_in("U8") ? kDLUInt : kDLInt), 8, 1};
  }
  const auto* const known = std::ranges::find(kDTypes, dtype, &KnownDType::dtype);
  if (known == kDTypes.end()) fail("dtype: expected one that DLPack has, got {}", to_string(dtype));
  return {known->code, known->bits, 1};
}

DLDataType parse_dlpack_type(std::string_view name) {
  const TVMFFIByteArray text{name.data(), name.size()};
  DLDataType dtype{};
  check(TVMFFIDataTypeFromString(&text, &dtype));
  return dtype;
}

Stream current_stream(Device device) {
  if (device.kind == DeviceKind::kCpu) return {};
  return {TVMFFIEnvGetStream(kDLCUDA, device.index)};
}

}  // namespace moefuse::python
