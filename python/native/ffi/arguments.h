#pragma once

#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "moefuse/tensor.h"

namespace moefuse::python {

// Reads a call's arguments in order. `name` is the Python argument's, for the `ArgumentError` that
// a value of another type gets.
class Arguments {
 public:
  explicit Arguments(std::span<const TVMFFIAny> values) : values_(values) {}

  bool boolean(std::string_view name);
  int integer(std::string_view name);
  // Such as an address.
  std::int64_t long_integer(std::string_view name);
  float real(std::string_view name);
  // A str or bytes, valid during the call.
  std::string_view text(std::string_view name);
  // Valid during the call.
  const DLTensor& tensor(std::string_view name);
  // A view that keeps its memory alive.
  Tensor weight(std::string_view name);
  // The same for integers that hold the codes of the format named.
  Tensor packed_weight(std::string_view name, std::string_view format);
  // The same for a tensor whose elements, if they are uint8, have `dtype`.
  Tensor bytes_as(std::string_view name, DType dtype);
  // The tvm-ffi object behind a tensor.
  TVMFFIObjectHandle tensor_object(std::string_view name);
  // A Python callable, kept alive.
  std::shared_ptr<void> function(std::string_view name);

  // Such as `optional(&Arguments::real, "clamp")`, which is empty for None.
  template <typename Value>
  std::optional<Value> optional(Value (Arguments::*read)(std::string_view), std::string_view name) {
    if (skip_none()) return std::nullopt;
    return (this->*read)(name);
  }

  // The next argument alone, to be read later.
  Arguments take_one(std::string_view name) { return Arguments({&next(name), 1}); }
  // Moves past the next argument if it is None.
  bool skip_none();
  bool at_end() const { return values_.empty(); }

 private:
  const TVMFFIAny& next(std::string_view name);

  std::span<const TVMFFIAny> values_;
};

}  // namespace moefuse::python
