#include "cuda/jit/jit.h"

#include "cuda/jit/compiler.h"
#include "cuda/jit/nvrtc.h"

namespace moefuse::cuda {

std::vector<Binary> compile(std::span<const Program> programs) {
  static auto& compiler = *new Compiler(embedded_headers());
  return compiler.compile(programs, cache_directory());
}

std::filesystem::path cache_directory() {
  if (auto chosen = path_from_environment("MOEFUSE_CACHE_DIR"); !chosen.empty()) return chosen;
  // The XDG specification says to ignore a relative path.
  if (auto xdg = path_from_environment("XDG_CACHE_HOME"); xdg.is_absolute()) return xdg / "moefuse";
  if (auto home = path_from_environment("HOME"); !home.empty()) return home / ".cache" / "moefuse";
  return {};
}

}  // namespace moefuse::cuda
