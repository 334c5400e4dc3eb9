#include "cuda/runtime/shared_library.h"

#include <dlfcn.h>

#include "core/fail.h"

namespace moefuse::cuda {

SharedLibrary::SharedLibrary(const std::string& file)
    : file_(file), handle_(dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_ == nullptr) error_ = dlerror();
}

void* SharedLibrary::find(const char* symbol) const {
  void* const address = dlsym(handle_, symbol);
  if (address == nullptr) {
    fail<DeviceError>("{}: expected a library of CUDA 12 or later, got one without {}", file_,
                      symbol);
  }
  return address;
}

std::filesystem::path SharedLibrary::file_of(const char* symbol) const {
  Dl_info info{};
  return dladdr(find(symbol), &info) != 0 ? info.dli_fname : file_;
}

}  // namespace moefuse::cuda
