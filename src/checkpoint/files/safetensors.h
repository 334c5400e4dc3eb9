#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/files/file.h"
#include "moefuse/tensor.h"

namespace moefuse::checkpoint {

using Shape = std::vector<std::int64_t>;

inline constexpr std::string_view kE8M0 = "F8_E8M0";

// A tensor in a file. Its bytes lie inside the file, and in a known format they fit its shape.
struct StoredTensor {
  std::shared_ptr<const File> file;
  std::string name;
  // As the file spells it, such as "BF16".
  std::string format;
  Shape shape;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;

  // Throws for a format that is not among `choices`.
  DType dtype(std::span<const DType> choices) const;
  // Zero for a format that is not known.
  std::int64_t element_bytes() const;
  bool is_integer() const {
    return element_bytes() != 0 && (format.starts_with('I') || format.starts_with('U'));
  }
  // The address need not be aligned.
  std::shared_ptr<void> map() const { return file->map(offset, bytes); }
};

using Header = std::map<std::string, StoredTensor, std::less<>>;

// Reads no tensor's data.
Header read_safetensors_header(const std::filesystem::path& path);

// Writes the packed CPU tensor `values` as the file's one tensor, of `shape`. After a failure,
// `path` is as it was.
void write_safetensors(const std::filesystem::path& path, const std::string& name,
                       const Tensor& values, const Shape& shape);

}  // namespace moefuse::checkpoint
