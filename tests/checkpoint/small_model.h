#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/loader/checkpoint.h"

namespace moefuse::checkpoint {

struct Entry {
  std::string format;
  std::vector<std::int64_t> shape;
  std::string bytes;
};

// Random bytes that depend on `name`.
Entry make_entry(const std::string& name, const std::string& format,
                 const std::vector<std::int64_t>& shape);

std::string bytes_of(const Tensor& tensor);
std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, const std::string& bytes);
// A safetensors file with this header and data.
std::string with_header(const std::string& header, const std::string& data = {});

// A checkpoint in a temporary folder, which tests change and then save.
class SmallModel {
 public:
  static constexpr std::int64_t kExperts = 4;
  static constexpr std::int64_t kHidden = 256;

  // Two MoE layers, under their published names. DeepSeek-V3 has a dense layer before them.
  explicit SmallModel(const std::string& family, const std::string& format = "BF16",
                      std::int64_t width = 128);
  ~SmallModel();
  SmallModel(const SmallModel&) = delete;
  SmallModel& operator=(const SmallModel&) = delete;

  // With scales if it is FP8.
  void add_matrix(const std::string& name, const std::string& format,
                  std::vector<std::int64_t> shape);
  // Replaces `from` wherever a tensor's name has it.
  void rename(const std::string& from, const std::string& to);
  std::string config_text() const;

  // Gives each layer's tensors `shards_per_layer` files, or with 0 puts all in model.safetensors.
  const SmallModel& save(int shards_per_layer = 0) const;

  LayerSpec load(std::optional<int> layer = {}) const { return load_layer(folder, layer, {}); }

  std::filesystem::path folder;
  // Values are JSON text.
  std::map<std::string, std::string> config;
  std::map<std::string, Entry> tensors;
  // Where the data starts, past a multiple of 8.
  int misalignment = 0;

 private:
  std::string file_with(const std::vector<std::string>& names) const;
};

}  // namespace moefuse::checkpoint
