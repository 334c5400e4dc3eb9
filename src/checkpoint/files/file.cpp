#include "checkpoint/files/file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <system_error>

namespace moefuse::checkpoint {

namespace fs = std::filesystem;

bool is_present(const fs::path& path) {
  std::error_code error;
  return fs::symlink_status(path, error).type() != fs::file_type::not_found;
}

File::File(fs::path path) : path_(std::move(path)), stream_(nullptr, &std::fclose) {
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (status.type() == fs::file_type::not_found && is_present(path_)) {
    fail_in(path_, "expected a file, got a link to '{}', which is missing",
            fs::read_symlink(path_, error).string());
  }
  if (error) fail_in(path_, "cannot open it: {}", error.message());
  // Opening a pipe would wait for ever.
  if (!fs::is_regular_file(status)) {
    fail_in(path_, "expected a file, got a {}",
            fs::is_directory(status) ? "folder" : "pipe or device");
  }
  stream_.reset(std::fopen(path_.c_str(), "rbe"));
  if (!stream_) fail_in(path_, "cannot open it: {}", std::strerror(errno));
  size_ = lseek(fileno(stream_.get()), 0, SEEK_END);

  constexpr std::string_view kPointerStart = "version https://git-lfs";
  if (size_ >= std::ssize(kPointerStart) && read(0, std::ssize(kPointerStart)) == kPointerStart) {
    fail_in(path_, "expected the file's contents, got a Git LFS pointer (run 'git lfs pull')");
  }
}

std::string File::read(std::int64_t offset, std::int64_t bytes) const {
  return {static_cast<const char*>(map(offset, bytes).get()), static_cast<std::size_t>(bytes)};
}

std::shared_ptr<void> File::map(std::int64_t offset, std::int64_t bytes) const {
  const std::int64_t lead = offset % sysconf(_SC_PAGESIZE);
  const std::size_t length = std::max<std::int64_t>(lead + bytes, 1);
  void* const start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                           fileno(stream_.get()), offset - lead);
  if (start == MAP_FAILED) fail_in(path_, "cannot map {} bytes: {}", bytes, std::strerror(errno));
  return {static_cast<std::byte*>(start) + lead, [start, length](void*) { munmap(start, length); }};
}

}  // namespace moefuse::checkpoint
