// Compiles kernels with NVRTC, through a cache on disk. Nothing here needs a GPU.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace moefuse::cuda {

// One translation unit.
struct Program {
  // Such as "experts". Part of the cache entry's file name.
  std::string name;
  // One line for `moefuse explain`.
  std::string purpose;
  // Compile-time parameters, then an #include of embedded headers, named as they are under src/.
  std::string source;
  // One that starts with "compute" gives PTX in place of a cubin.
  std::string architecture = "sm_90a";
};

struct Binary {
  std::vector<char> cubin;
  // What NVRTC and ptxas printed, with registers and spills for each kernel. Cached too.
  std::string log;
  bool from_cache = false;
  // Why the next process will have to compile it again. Empty if it is on disk.
  std::string why_not_stored = {};
};

// Builds the programs side by side. Throws `DeviceError` if NVRTC is missing or rejects one.
std::vector<Binary> compile(std::span<const Program> programs);
inline Binary compile(const Program& program) { return compile({&program, 1})[0]; }

// MOEFUSE_CACHE_DIR, or else moefuse/ in the XDG cache folder. Empty if there is neither.
std::filesystem::path cache_directory();

}  // namespace moefuse::cuda
