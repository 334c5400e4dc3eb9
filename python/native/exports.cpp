#include "exports.h"

#include <memory>
#include <nlohmann/json.hpp>
#include <vector>

#include "core/fail.h"
#include "core/parts.h"
#include "ffi/dlpack.h"
#include "ffi/json.h"

namespace moefuse::python {
namespace {

// A tvm-ffi tensor of `view`'s memory and layout, which holds `view.owner` and has type `dtype`.
TVMFFIAny make_tensor(const Tensor& view, DLDataType dtype) {
  struct Exported {
    Tensor view;
    DLManagedTensor managed;
  };
  auto exported = std::make_unique<Exported>(Exported{view, {}});
  const DLDeviceType kind = view.device.kind == DeviceKind::kCuda ? kDLCUDA : kDLCPU;
  exported->managed = {
      .dl_tensor = {view.data,
                    {kind, view.device.index},
                    view.rank(),
                    dtype,
                    &exported->view.shape[0],
                    &exported->view.strides[0],
                    0},
      .manager_ctx = exported.get(),
      .deleter = [](DLManagedTensor* self) { delete static_cast<Exported*>(self->manager_ctx); }};
  TVMFFIObjectHandle object = nullptr;
  check(TVMFFITensorFromDLPack(&exported.release()->managed, 0, 0, &object));
  return make_object(object);
}

// Under some dtype of the same size, for what has no use for the values.
DLTensor as_plain_words(DLTensor tensor) {
  const int bits = tensor.dtype.bits * tensor.dtype.lanes;
  const std::uint8_t code = bits == 8 ? kDLFloat8_e4m3fn : bits == 16 ? kDLFloat : kDLInt;
  tensor.dtype = {code, static_cast<std::uint8_t>(bits), 1};
  return tensor;
}

Tensor in_storage_order(const Tensor& tensor) {
  return is_transposed(tensor) ? tensor.transposed() : tensor;
}

}  // namespace

TVMFFIAny arguments_of(const LayerSpec& spec) {
  std::vector<Tensor> tensors;
  return make_text(fields_of(spec, &tensors).dump());
}

TVMFFIAny tensor_of(const LayerSpec& spec, int number) {
  std::vector<Tensor> tensors;
  fields_of(spec, &tensors);
  const Tensor& tensor = tensors.at(number);
  return make_tensor(tensor, dlpack_type_of(tensor.dtype));
}

TVMFFIAny unowned_view(Arguments& arguments) {
  const std::string_view name = arguments.text("name");
  const DLTensor& tensor = arguments.tensor(name);
  return make_tensor(view_of(as_plain_words(tensor), name), tensor.dtype);
}

TVMFFIAny tensor_bytes(Arguments& arguments) {
  const Tensor source =
      in_storage_order(view_of(as_plain_words(arguments.tensor("tensor")), "tensor"));
  const Tensor packed = Tensor::empty(source.dtype, source.shape);
  copy(source, packed);
  const TVMFFIByteArray bytes{static_cast<const char*>(packed.data),
                              static_cast<std::size_t>(packed.num_bytes())};
  TVMFFIAny result{};
  check(TVMFFIBytesFromByteArray(&bytes, &result));
  return result;
}

TVMFFIAny tensor_from_bytes(Arguments& arguments) {
  const std::string_view bytes = arguments.text("bytes");
  const std::string_view dtype = arguments.text("dtype");
  const Device device = find_device(arguments.text("device"));
  const bool transposed = arguments.boolean("transposed");
  std::vector<std::int64_t> shape;
  while (!arguments.at_end()) shape.push_back(arguments.long_integer("shape"));

  DLTensor described = {.data = const_cast<char*>(bytes.data()),
                        .device = {kDLCPU, 0},
                        .ndim = static_cast<int>(shape.size()),
                        .dtype = parse_dlpack_type(dtype),
                        .shape = shape.data(),
                        .strides = nullptr,
                        .byte_offset = 0};
  const Tensor words = view_of(as_plain_words(described), "tensor");
  if (words.num_bytes() != std::ssize(bytes)) {
    fail("bytes: expected {} for shape {}, got {}", words.num_bytes(), to_string(words.shape),
         bytes.size());
  }
  // The bytes need not be aligned for the dtype.
  const Tensor stored =
      Tensor::empty(words.dtype, transposed ? words.transposed().shape : words.shape);
  bytes.copy(static_cast<char*>(stored.data), bytes.size());
  return make_tensor((transposed ? stored.transposed() : stored).to(device), described.dtype);
}

}  // namespace moefuse::python
