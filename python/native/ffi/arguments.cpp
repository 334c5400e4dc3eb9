#include "ffi/arguments.h"

#include <memory>
#include <string>
#include <utility>

#include "core/fail.h"
#include "ffi/dlpack.h"

namespace moefuse::python {
namespace {

std::optional<std::string_view> text_of(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFIRawStr:
      return value.v_c_str;
    case kTVMFFISmallStr:
    case kTVMFFISmallBytes:
      return std::string_view(value.v_bytes, value.small_str_len);
    case kTVMFFIStr:
    case kTVMFFIBytes: {
      const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(value.v_ptr);
      return std::string_view(bytes->data, bytes->size);
    }
    default:
      return std::nullopt;
  }
}

std::string describe(const TVMFFIAny& value) {
  if (const auto text = text_of(value)) return fmt::format("'{}'", *text);
  switch (value.type_index) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return value.v_int64 != 0 ? "True" : "False";
    case kTVMFFIInt:
      return fmt::format("{}", value.v_int64);
    case kTVMFFIFloat:
      return fmt::format("{:#}", value.v_float64);
    case kTVMFFITensor:
      return "a tensor";
    case kTVMFFIArray:
      return "a sequence";
    default:
      return "an object of another type";
  }
}

[[noreturn]] void refuse(std::string_view name, std::string_view expected, const TVMFFIAny& value) {
  fail("{}: expected {}, got {}", name, expected, describe(value));
}

Tensor owning(TVMFFIObjectHandle object, Tensor view) {
  TVMFFIObjectIncRef(object);
  view.owner = std::shared_ptr<void>(object, TVMFFIObjectDecRef);
  return view;
}

}  // namespace

const TVMFFIAny& Arguments::next(std::string_view name) {
  if (values_.empty()) fail("{}: expected a value, got none", name);
  const TVMFFIAny& value = values_.front();
  values_ = values_.subspan(1);
  return value;
}

bool Arguments::skip_none() {
  if (values_.empty() || values_.front().type_index != kTVMFFINone) return false;
  values_ = values_.subspan(1);
  return true;
}

bool Arguments::boolean(std::string_view name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFIBool) refuse(name, "True or False", value);
  return value.v_int64 != 0;
}

int Arguments::integer(std::string_view name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFIInt || !std::in_range<int>(value.v_int64)) {
    refuse(name, "a 32-bit integer", value);
  }
  return static_cast<int>(value.v_int64);
}

std::int64_t Arguments::long_integer(std::string_view name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFIInt) refuse(name, "an integer", value);
  return value.v_int64;
}

std::shared_ptr<void> Arguments::function(std::string_view name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFIFunction) refuse(name, "a function", value);
  TVMFFIObjectIncRef(value.v_ptr);
  return {value.v_ptr, TVMFFIObjectDecRef};
}

float Arguments::real(std::string_view name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index == kTVMFFIInt) return static_cast<float>(value.v_int64);
  if (value.type_index != kTVMFFIFloat) refuse(name, "a number", value);
  return static_cast<float>(value.v_float64);
}

std::string_view Arguments::text(std::string_view name) {
  const TVMFFIAny& value = next(name);
  const auto text = text_of(value);
  if (!text) refuse(name, "a string", value);
  return *text;
}

TVMFFIObjectHandle Arguments::tensor_object(std::string_view name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFITensor) refuse(name, "a tensor", value);
  return value.v_ptr;
}

const DLTensor& Arguments::tensor(std::string_view name) {
  if (!values_.empty() && values_.front().type_index == kTVMFFIDLTensorPtr) {
    return *static_cast<const DLTensor*>(next(name).v_ptr);
  }
  return *TVMFFITensorGetDLTensorPtr(tensor_object(name));
}

Tensor Arguments::weight(std::string_view name) {
  TVMFFIObjectHandle object = tensor_object(name);
  return owning(object, view_of(*TVMFFITensorGetDLTensorPtr(object), name));
}

Tensor Arguments::packed_weight(std::string_view name, std::string_view format) {
  TVMFFIObjectHandle object = tensor_object(name);
  return owning(object, packed_view_of(*TVMFFITensorGetDLTensorPtr(object), name, format));
}

Tensor Arguments::bytes_as(std::string_view name, DType dtype) {
  TVMFFIObjectHandle object = tensor_object(name);
  DLTensor tensor = *TVMFFITensorGetDLTensorPtr(object);
  const bool is_bytes = tensor.dtype.code == kDLUInt && tensor.dtype.bits == 8;
  if (is_bytes) tensor.dtype.code = kDLFloat8_e8m0fnu;
  Tensor view = view_of(tensor, name);
  if (is_bytes) view.dtype = dtype;
  return owning(object, view);
}

}  // namespace moefuse::python
