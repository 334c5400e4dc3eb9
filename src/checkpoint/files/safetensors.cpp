#include "checkpoint/files/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/files/json.h"

namespace moefuse::checkpoint {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

// A file starts with its header's length.
constexpr std::int64_t kLengthBytes = sizeof(std::uint64_t);

using Spelling = std::pair<DType, std::string_view>;
constexpr std::array<Spelling, 7> kSpellings = {{{DType::kF32, "F32"},
                                                 {DType::kF16, "F16"},
                                                 {DType::kBF16, "BF16"},
                                                 {DType::kF8E4M3, "F8_E4M3"},
                                                 {DType::kF8E8M0, kE8M0},
                                                 {DType::kI32, "I32"},
                                                 {DType::kI64, "I64"}}};

std::string_view format_of(DType dtype) {
  return std::ranges::find(kSpellings, dtype, &Spelling::first)->second;
}

std::optional<Shape> read_sizes(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  Shape sizes;
  for (const json& item : *list) {
    const std::optional<std::int64_t> size = as_size(item);
    if (!size) return std::nullopt;
    sizes.push_back(*size);
  }
  return sizes;
}

void check_bytes(const StoredTensor& tensor) {
  if (tensor.element_bytes() == 0) return;
  // In double, so that it cannot wrap round.
  auto expected = static_cast<double>(tensor.element_bytes());
  for (const std::int64_t size : tensor.shape) expected *= static_cast<double>(size);
  if (expected != static_cast<double>(tensor.bytes)) {
    fail_in(tensor.file->path(), "{}: expected {} bytes for {} [{}], got {}", tensor.name, expected,
            tensor.format, fmt::join(tensor.shape, ", "), tensor.bytes);
  }
}

StoredTensor read_entry(const std::shared_ptr<const File>& file, const std::string& name,
                        const json& entry, std::int64_t data_start) {
  const auto format = entry.find("dtype");
  const std::optional<Shape> shape = read_sizes(entry, "shape");
  const std::optional<Shape> range = read_sizes(entry, "data_offsets");
  if (format == entry.end() || !format->is_string() || !shape || !range || range->size() != 2 ||
      range->front() > range->back()) {
    fail_in(file->path(), "{}: expected a dtype, a shape and two rising data_offsets, got {}", name,
            excerpt(entry));
  }
  return {.file = file,
          .name = name,
          .format = format->get<std::string>(),
          .shape = *shape,
          .offset = data_start + range->front(),
          .bytes = range->back() - range->front()};
}

void check_ranges(const File& file, const Header& header) {
  std::vector<const StoredTensor*> tensors;
  for (const auto& [name, tensor] : header) tensors.push_back(&tensor);
  std::ranges::sort(tensors, {},
                    [](const StoredTensor* t) { return std::pair(t->offset, t->bytes); });
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const StoredTensor& tensor = *tensors[i];
    const std::int64_t end = tensor.offset + tensor.bytes;
    if (end > file.size()) {
      fail_in(file.path(),
              "cut short, or its offsets are wrong: {} ends at byte {}, but the file has {}",
              tensor.name, end, file.size());
    }
    check_bytes(tensor);
    if (i + 1 < tensors.size() && end > tensors[i + 1]->offset) {
      fail_in(file.path(), "expected tensors that lie apart, got {} overlapping {}", tensor.name,
              tensors[i + 1]->name);
    }
  }
}

std::int64_t read_header_length(const File& file) {
  if (file.size() < kLengthBytes) {
    fail_in(file.path(), "cut short: expected a safetensors header, got {} bytes", file.size());
  }
  std::uint64_t length = 0;
  std::memcpy(&length, file.read(0, kLengthBytes).data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    fail_in(file.path(), "not a safetensors file: expected a header of at most {} bytes, got {}",
            kMaxJsonBytes, length);
  }
  if (std::cmp_greater(length, file.size() - kLengthBytes)) {
    fail_in(file.path(), "cut short: its header ends at byte {}, but the file has {}",
            length + kLengthBytes, file.size());
  }
  return static_cast<std::int64_t>(length);
}

}  // namespace

DType StoredTensor::dtype(std::span<const DType> choices) const {
  std::vector<std::string_view> names;
  for (const DType choice : choices) {
    if (format == names.emplace_back(format_of(choice))) return choice;
  }
  fail_in<ArgumentError>(file->path(), "{}: expected dtype {}, got {}", name,
                         fmt::join(names, " or "), format);
}

std::int64_t StoredTensor::element_bytes() const {
  for (const int bytes : {1, 2, 4, 8}) {
    if (format == fmt::format("U{}", 8 * bytes) || format == fmt::format("I{}", 8 * bytes)) {
      return bytes;
    }
  }
  const auto* const known = std::ranges::find(kSpellings, format, &Spelling::second);
  return known == kSpellings.end() ? 0 : size_of(known->first);
}

Header read_safetensors_header(const fs::path& path) {
  const auto file = std::make_shared<const File>(path);
  const std::int64_t length = read_header_length(*file);
  const json entries = read_json_object(*file, kLengthBytes, length);
  Header header;
  for (const auto& [name, entry] : entries.items()) {
    if (name == "__metadata__") continue;
    header.emplace(name, read_entry(file, name, entry, kLengthBytes + length));
  }
  check_ranges(*file, header);
  return header;
}

void write_safetensors(const fs::path& path, const std::string& name, const Tensor& values,
                       const Shape& shape) {
  std::string header = json{{name,
                             {{"dtype", format_of(values.dtype)},
                              {"shape", shape},
                              {"data_offsets", {0, values.num_bytes()}}}}}
                           .dump();
  // Aligns the data, for readers that map it.
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>, std::uint64_t>(header.size());

  // A rename replaces whatever has the name, be it a link or a device.
  std::error_code error;
  const bool replaces = fs::exists(path, error);
  if (replaces && !fs::is_regular_file(path)) {
    fail_in(path, "expected the name of a file to write, got a folder, pipe or device");
  }
  const fs::path target = replaces ? fs::canonical(path) : path;
  const fs::path partial = target.parent_path() / fmt::format(".moefuse-{}.partial", getpid());
  std::ofstream stream(partial, std::ios::binary);
  stream.write(length.data(), kLengthBytes) << header;
  stream.write(static_cast<const char*>(values.data), values.num_bytes());
  if (stream) stream.close();
  if (!stream || std::rename(partial.c_str(), target.c_str()) != 0) {
    const std::string cause = std::strerror(errno);
    fs::remove(partial, error);
    fail_in(path, "cannot write it: {}", cause);
  }
}

}  // namespace moefuse::checkpoint
