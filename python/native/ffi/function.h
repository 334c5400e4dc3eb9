// C++ callables as tvm-ffi functions. The binding uses tvm-ffi's C ABI alone, which is stable, so
// that a build against any release loads under every other one in the supported range.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <string_view>
#include <utility>

#include "ffi/arguments.h"

namespace moefuse::python {

inline constexpr TVMFFIAny kNone{};

// Throws what a failed call of the C ABI left behind.
void check(int status);

TVMFFIAny make_integer(std::int64_t value);
TVMFFIAny make_text(std::string_view text);
// Takes over the caller's reference.
TVMFFIAny make_object(TVMFFIObjectHandle object);

// Hands the exception in flight to Python, and returns the status that says so.
int raise_in_python() noexcept;

// Runs `body`, an `Arguments& -> TVMFFIAny`, under the calling convention of the C ABI.
template <typename Body>
int call(const Body& body, const TVMFFIAny* values, std::int32_t count, TVMFFIAny* result) {
  try {
    Arguments arguments({values, static_cast<std::size_t>(count)});
    *result = body(arguments);
    return 0;
  } catch (...) {
    return raise_in_python();
  }
}

// A Python callable that owns `body`.
template <typename Body>
TVMFFIAny make_function(Body body) {
  TVMFFIObjectHandle function = nullptr;
  check(TVMFFIFunctionCreate(
      new Body(std::move(body)),
      [](void* self, const TVMFFIAny* values, std::int32_t count, TVMFFIAny* result) {
        return call(*static_cast<const Body*>(self), values, count, result);
      },
      [](void* self) { delete static_cast<Body*>(self); }, &function));
  return make_object(function);
}

}  // namespace moefuse::python
