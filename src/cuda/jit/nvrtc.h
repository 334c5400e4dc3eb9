// NVRTC, loaded at run time. tests/cuda/runtime/declarations_test.cpp holds the prototypes to
// nvrtc.h.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/jit/jit.h"
#include "cuda/runtime/shared_library.h"

namespace moefuse::cuda {
namespace rtc {

using Handle = void*;

[[noreturn]] void fail_call(std::string_view symbol, int status);

template <Symbol kSymbol, typename... Args>
using Function = Imported<fail_call, kSymbol, Args...>;

struct Functions {
  const SharedLibrary& library;

  Function<"nvrtcVersion", int*, int*> version{library};
  Function<"nvrtcCreateProgram", Handle*, const char*, const char*, int, const char* const*,
           const char* const*>
      create_program{library};
  Function<"nvrtcDestroyProgram", Handle*> destroy_program{library};
  Function<"nvrtcCompileProgram", Handle, int, const char* const*> compile_program{library};
  Function<"nvrtcGetProgramLogSize", Handle, std::size_t*> get_log_size{library};
  Function<"nvrtcGetProgramLog", Handle, char*> get_log{library};
  Function<"nvrtcGetPTXSize", Handle, std::size_t*> get_ptx_size{library};
  Function<"nvrtcGetPTX", Handle, char*> get_ptx{library};
  Function<"nvrtcGetCUBINSize", Handle, std::size_t*> get_cubin_size{library};
  Function<"nvrtcGetCUBIN", Handle, char*> get_cubin{library};
};

}  // namespace rtc

// Empty when the variable is unset or empty.
inline std::filesystem::path path_from_environment(const char* variable) {
  const char* const value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

// A file that a program may include.
struct Header {
  // As it is under src/, such as "math/scores.h".
  const char* name;
  const char* text;
};

struct Nvrtc {
  rtc::Functions functions;
  std::filesystem::path file = {};
  int major = 0;
  int minor = 0;
  std::vector<const char*> flags = {};
  // The release and the flags: all that decides a cubin but the text that is compiled.
  std::string identity = {};

  // Throws `DeviceError`, with the compiler's log, if the program is rejected.
  Binary build(const Program& program, std::span<const Header> headers) const;
};

// Loads it on first use, or throws `DeviceError`.
const Nvrtc& nvrtc();

}  // namespace moefuse::cuda
