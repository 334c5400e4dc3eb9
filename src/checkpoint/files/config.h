#pragma once

#include <fmt/core.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moefuse::checkpoint {

using Synonyms = std::vector<std::string_view>;

// A model's config.json. A key is looked for under text_config and then at the top, and "a.b" is
// the key or index b inside a. Values are read as int (from 0 up), float, bool, std::string or a
// std::vector of int or std::string, and one of another type is an error.
class Config {
 public:
  explicit Config(std::filesystem::path path);
  // From JSON in memory. Errors put `name` in place of a path.
  Config(std::filesystem::path name, std::string_view text);

  const std::filesystem::path& path() const { return path_; }

  // With the values that `per_layer_config` gives the layer in place of the model's.
  Config of_layer(int layer) const;
  // The value of `key` as a config of its own, unless it is absent, null or empty. As in
  // Transformers, the one at the top hides that under text_config.
  std::optional<Config> section(std::string_view key) const;
  // The values in the object or list under `key`, or those whose names are `wanted`.
  std::vector<Config> entries(std::string_view key,
                              const std::function<bool(std::string_view)>& wanted = {}) const;

  // Present, and not null.
  bool has(std::string_view key) const;

  // Present, and neither null nor false.
  bool is_on(std::string_view key) const;
  // The value is this string, in either case.
  bool says(std::string_view key, std::string_view word) const;
  // Nothing unless the value is a list.
  std::optional<int> length(std::string_view key) const;

  // The first of `synonyms` that has a value, or else the first that is null, or else the first.
  std::string_view key_among(const Synonyms& synonyms) const;
  // The key of a layer's own value, where `key` lists one for each layer, or else `key`.
  std::string key_at(std::string_view key, int layer) const;
  // The model_type of a multimodal wrapper, which text_config hides from `find`.
  std::string outer_model_type() const;

  // Nothing if the key is absent or null.
  template <typename T>
  std::optional<T> find(std::string_view key) const;

  // Transformers gives an absent key the model's default, while null turns the option off.
  template <typename T>
  T option(std::string_view key, T if_absent, T if_null = {}) const {
    return lookup(key) == nullptr ? if_absent : find<T>(key).value_or(if_null);
  }

  // A number from 1 up, under the first of `synonyms` that is there. With `layer`, it may be one
  // of a list.
  int size(const Synonyms& synonyms, std::optional<int> layer = std::nullopt) const;

  // Refuses any string but `value`.
  void require_if_present(std::string_view key, std::string_view value) const;
  // Refuses any number or flag but `value`.
  template <typename T>
  void require_value(std::string_view key, T value) const {
    if (option(key, value, value) != value) refuse(key, fmt::format("{}", value));
  }
  // Refuses, as not implemented, the value that `key` has.
  [[noreturn]] void refuse(std::string_view key, std::string_view expected) const;

 private:
  const nlohmann::json* lookup(std::string_view key) const;
  Config part(const nlohmann::json& value, std::string_view key) const;

  std::filesystem::path path_;
  std::shared_ptr<const nlohmann::json> root_;
  // Inside `root_`, or null.
  const nlohmann::json* overrides_ = nullptr;
  // Where `root_` is in the file, as errors put it before a key.
  std::string prefix_;
};

}  // namespace moefuse::checkpoint
