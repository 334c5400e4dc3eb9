#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moefuse::checkpoint {

// A model's config.json. A key is looked for under text_config and then at the top, and "a.b" is
// the key b inside a. Values are read as int (from 0 up), float, bool, std::string or
// std::vector<int>, and one of another type is an error.
class Config {
 public:
  explicit Config(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }

  // Present, and not null.
  bool has(std::string_view key) const;

  // Nothing if the key is absent or null.
  template <typename T>
  std::optional<T> find(std::string_view key) const;

  // Transformers gives an absent key the model's default, while null turns the option off.
  template <typename T>
  T option(std::string_view key, T if_absent, T if_null = {}) const {
    return lookup(key) == nullptr ? if_absent : find<T>(key).value_or(if_null);
  }

  // A number from 1 up, under the first of `synonyms` that is there.
  int size(const std::vector<std::string_view>& synonyms) const;

  // Refuses, as not implemented, the value that `key` has.
  [[noreturn]] void refuse(std::string_view key, std::string_view expected) const;

 private:
  const nlohmann::json* lookup(std::string_view key) const;

  std::filesystem::path path_;
  std::shared_ptr<const nlohmann::json> root_;
};

}  // namespace moefuse::checkpoint
