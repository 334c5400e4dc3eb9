#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/files/safetensors.h"

namespace moefuse::checkpoint {

inline constexpr const char* kSingleFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

// A folder's tensors by name, in one file or in shards. A shard is opened when it is first needed.
class Store {
 public:
  // It knows only the names that start with one of `prefixes`, since a model may have a million.
  Store(std::filesystem::path folder, std::vector<std::string> prefixes);

  bool contains(std::string_view name) const { return file_of_.contains(name); }
  bool has_names_under(std::string_view prefix) const;
  // Relative to the folder.
  std::set<std::string> files_under(std::string_view prefix) const;

  const StoredTensor& look_at(const std::string& name);
  // The same, and counts the tensor as used.
  const StoredTensor& take(const std::string& name);
  // Counts the tensors whose names start with `prefix` as taken.
  void leave(std::string_view prefix);
  // Throws if a tensor whose name starts with `prefix` was never taken.
  void require_all_taken(std::string_view prefix) const;

 private:
  bool is_wanted(std::string_view name) const;
  void read_index();
  const Header& open(const std::string& file);

  std::filesystem::path folder_;
  std::vector<std::string> prefixes_;
  // The file that lists the names.
  std::filesystem::path listing_;
  std::map<std::string, std::string, std::less<>> file_of_;
  std::map<std::string, Header> headers_;
  std::set<std::string> taken_;
};

}  // namespace moefuse::checkpoint
