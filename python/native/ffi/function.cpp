#include "ffi/function.h"

#include <exception>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "moefuse/error.h"

namespace moefuse::python {
namespace {

// Null if there is no memory for it. It has no native backtrace: to make one, tvm-ffi reads the
// loaded libraries' symbols, which takes a second and keeps up to hundreds of megabytes.
TVMFFIObjectHandle make_error(std::string_view kind, std::string_view message) noexcept {
  const TVMFFIByteArray kind_bytes{kind.data(), kind.size()};
  const TVMFFIByteArray message_bytes{message.data(), message.size()};
  const TVMFFIByteArray backtrace{"", 0};
  TVMFFIObjectHandle error = nullptr;
  TVMFFIErrorCreate(&kind_bytes, &message_bytes, &backtrace, &error);
  return error;
}

constexpr std::string_view kOutOfMemory = "out of host memory";
// Only for when no error can be made, because tvm-ffi adds frames to an error in place.
void* const kSpareError = make_error("MemoryError", kOutOfMemory);

void set_raised(std::string_view kind, std::string_view message) noexcept {
  TVMFFIObjectHandle error = make_error(kind, message);
  if (error == nullptr) return TVMFFIErrorSetRaised(kSpareError);
  TVMFFIErrorSetRaised(error);
  TVMFFIObjectDecRef(error);
}

std::string copy_of(const TVMFFIByteArray& text) { return {text.data, text.size}; }

// An error of tvm-ffi's, or of a callback's, on its way back to Python.
struct ForeignError : std::runtime_error {
  explicit ForeignError(const TVMFFIErrorCell& error)
      : std::runtime_error(copy_of(error.message)), kind(copy_of(error.kind)) {}

  std::string kind;
};

}  // namespace

void check(int status) {
  if (status == 0) return;
  TVMFFIObjectHandle error = nullptr;
  TVMFFIErrorMoveFromRaised(&error);
  // tvm-ffi runs Python code to store a callback's exception, and a signal can cut that short.
  if (error == nullptr) throw std::runtime_error("a callback was interrupted");
  const std::unique_ptr<void, int (*)(void*)> owner(error, TVMFFIObjectDecRef);
  throw ForeignError(*TVMFFIErrorGetCellPtr(error));
}

TVMFFIAny make_integer(std::int64_t value) {
  TVMFFIAny any{};
  any.type_index = kTVMFFIInt;
  any.v_int64 = value;
  return any;
}

TVMFFIAny make_text(std::string_view text) {
  const TVMFFIByteArray bytes{text.data(), text.size()};
  TVMFFIAny any{};
  check(TVMFFIStringFromByteArray(&bytes, &any));
  return any;
}

TVMFFIAny make_object(TVMFFIObjectHandle object) {
  TVMFFIAny any{};
  any.type_index = TVMFFIObjectGetTypeIndex(object);
  any.v_ptr = object;
  return any;
}

int raise_in_python() noexcept {
  try {
    throw;
  } catch (const ArgumentError& error) {
    set_raised("ValueError", error.what());
  } catch (const FileError& error) {
    set_raised("OSError", error.what());
  } catch (const ForeignError& error) {
    set_raised(error.kind, error.what());
  } catch (const std::bad_alloc&) {
    set_raised("MemoryError", kOutOfMemory);
  } catch (const std::exception& error) {
    set_raised("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace moefuse::python
