#include "cuda/runtime/driver.h"

#include "core/fail.h"

namespace moefuse::cuda {
namespace {

const SharedLibrary& driver_library() {
  // Never destroyed, like all of this folder's statics: the destructors of other statics free
  // device memory at exit.
  static const auto& library = *new SharedLibrary("libcuda.so.1");
  if (!library.is_loaded()) {
    fail<DeviceError>("no NVIDIA driver was found ({})", library.error());
  }
  return library;
}

}  // namespace

const cu::Driver& driver() {
  static const cu::Driver functions{driver_library()};
  return functions;
}

void cu::fail_call(std::string_view symbol, int status) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  driver().get_error_name.unchecked(status, &name);
  driver().get_error_string.unchecked(status, &meaning);
  if (name == nullptr || meaning == nullptr) {
    fail<DeviceError>("{} failed with CUDA error {}", symbol, status);
  }
  fail<DeviceError>("{} failed: {} ({})", symbol, meaning, name);
}

}  // namespace moefuse::cuda
