#include "cuda/jit/disk_cache.h"

#include <fmt/core.h>

#include <cerrno>
#include <cstdint>
#include <fstream>
#include <random>
#include <utility>

namespace moefuse::cuda {
namespace {

namespace fs = std::filesystem;

// An entry is the key, the log, the cubin and this.
struct Trailer {
  std::uint64_t log_bytes;
  std::uint64_t cubin_bytes;
  std::uint64_t checksum;
};

// Bounds what a stray file can make us allocate.
constexpr std::uintmax_t kMaxEntryBytes = std::uintmax_t{1} << 28;

// FNV-1a, because std::hash need not agree between processes.
std::uint64_t hash(std::span<const char> bytes, std::uint64_t state = 0xCBF29CE484222325) {
  for (const char byte : bytes) state = (state ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return state;
}

Trailer trailer_of(const Binary& binary) {
  return {binary.log.size(), binary.cubin.size(), hash(binary.cubin, hash(binary.log))};
}

void read_into(std::istream& file, std::span<char> bytes) {
  file.read(bytes.data(), std::ssize(bytes));
}

}  // namespace

CacheEntry::CacheEntry(const fs::path& folder, std::string_view name, std::string key)
    : key_(std::move(key)) {
  if (!folder.empty()) file_ = folder / fmt::format("{}-{:016x}.kernel", name, hash(key_));
}

std::optional<Binary> CacheEntry::read() const {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(file_, error);
  if (error || size < key_.size() + sizeof(Trailer) || size > kMaxEntryBytes) return std::nullopt;

  std::ifstream file(file_, std::ios::binary);
  std::string contents(size - sizeof(Trailer), '\0');
  Trailer trailer{};
  read_into(file, contents);
  read_into(file, {reinterpret_cast<char*>(&trailer), sizeof(trailer)});
  if (!file || !contents.starts_with(key_)) return std::nullopt;

  const std::string_view payload = std::string_view{contents}.substr(key_.size());
  if (trailer.log_bytes > payload.size() ||
      trailer.cubin_bytes != payload.size() - trailer.log_bytes ||
      trailer.checksum != hash(payload)) {
    return std::nullopt;
  }
  const std::string_view cubin = payload.substr(trailer.log_bytes);
  return Binary{.cubin = {cubin.begin(), cubin.end()},
                .log = std::string(payload.substr(0, trailer.log_bytes)),
                .from_cache = true};
}

std::string CacheEntry::write(const Binary& binary) const {
  if (file_.empty()) return "there is no cache folder: set MOEFUSE_CACHE_DIR or HOME";
  const auto because_of = [this](const std::error_code& error) {
    return fmt::format("cannot write to {}: {}", file_.parent_path().string(), error.message());
  };
  std::error_code error;
  fs::create_directories(file_.parent_path(), error);
  if (error) return because_of(error);

  // Not the process id, which containers that share a folder have in common.
  std::random_device random;
  const fs::path draft = fmt::format("{}.{:08x}{:08x}.tmp", file_.string(), random(), random());
  const Trailer trailer = trailer_of(binary);
  std::ofstream file(draft, std::ios::binary);
  file << key_ << binary.log;
  file.write(binary.cubin.data(), std::ssize(binary.cubin));
  file.write(reinterpret_cast<const char*>(&trailer), sizeof(trailer));
  file.close();

  // No fsync: the checksum catches an entry that a power cut leaves incomplete.
  if (file) fs::rename(draft, file_, error);
  if (file && !error) return {};
  std::string cause = because_of(file ? error : std::error_code(errno, std::generic_category()));
  fs::remove(draft, error);
  return cause;
}

}  // namespace moefuse::cuda
