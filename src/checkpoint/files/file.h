#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "core/fail.h"

namespace moefuse::checkpoint {

template <typename Error = FileError, typename... Args>
[[noreturn]] void fail_in(const std::filesystem::path& path, fmt::format_string<Args...> format,
                          Args&&... args) {
  fail<Error>("{}: {}", path.string(), fmt::format(format, std::forward<Args>(args)...));
}

// True for a link that leads nowhere too, so that opening it can say so.
bool is_present(const std::filesystem::path& path);

// An open, regular file that is not a Git LFS pointer.
class File {
 public:
  explicit File(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return size_; }

  // Both take a range inside the file.
  std::string read(std::int64_t offset, std::int64_t bytes) const;
  // The mapping outlives this object, and writes to it never reach the file.
  std::shared_ptr<void> map(std::int64_t offset, std::int64_t bytes) const;

 private:
  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream_;
  std::int64_t size_ = 0;
};

}  // namespace moefuse::checkpoint
