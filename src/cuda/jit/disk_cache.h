// Compiled kernels on disk, shared between processes without a lock.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/jit/jit.h"

namespace moefuse::cuda {

// One file. It holds its whole key, so two keys with the same hash cannot be confused.
class CacheEntry {
 public:
  // With an empty `folder` nothing is read or written.
  CacheEntry(const std::filesystem::path& folder, std::string_view name, std::string key);

  // Nothing if the file is missing, cut short or damaged.
  std::optional<Binary> read() const;
  // Readers see the old file or the whole new one. Returns the cause of a failure, or nothing.
  std::string write(const Binary& binary) const;

 private:
  std::string key_;
  std::filesystem::path file_;
};

}  // namespace moefuse::cuda
