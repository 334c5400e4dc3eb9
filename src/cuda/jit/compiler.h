#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "cuda/jit/jit.h"
#include "cuda/jit/nvrtc.h"

namespace moefuse::cuda {

// src/math and src/cuda/kernels, which the build puts into the library.
std::span<const Header> embedded_headers();

// `compile` for one set of headers. It remembers what it has returned, so the layers of a model
// share one build even where the folder cannot be written.
class Compiler {
 public:
  // The names and texts must outlive it.
  explicit Compiler(std::span<const Header> headers) : headers_(headers.begin(), headers.end()) {}

  std::vector<Binary> compile(std::span<const Program> programs,
                              const std::filesystem::path& folder);

 private:
  struct Slot {
    // Held through the build, so that threads that want the same program wait for one of them.
    std::mutex mutex;
    std::optional<Binary> binary;
  };

  Slot& slot_for(const Program& program, const std::filesystem::path& folder);
  std::string key_of(const Program& program) const;
  Binary compile_one(const Program& program, const std::filesystem::path& folder);

  std::vector<Header> headers_;
  std::mutex slots_mutex_;
  // By folder, name, and architecture with source.
  std::map<std::tuple<std::string, std::string, std::string>, Slot> slots_;
};

}  // namespace moefuse::cuda
