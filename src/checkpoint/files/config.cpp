#include "checkpoint/files/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/files/json.h"

namespace moefuse::checkpoint {
namespace {

using nlohmann::json;

const json* child(const json& parent, std::string_view key) {
  std::size_t index = 0;
  if (parent.is_array() && std::from_chars(key.begin(), key.end(), index).ec == std::errc()) {
    return index < parent.size() ? &parent[index] : nullptr;
  }
  const auto entry = parent.find(std::string(key));
  return entry == parent.end() ? nullptr : &*entry;
}

const json* descend(const json& parent, std::string_view key) {
  const std::size_t dot = key.find('.');
  const json* const entry = child(parent, key.substr(0, dot));
  if (entry == nullptr || dot == std::string_view::npos) return entry;
  return descend(*entry, key.substr(dot + 1));
}

template <typename T>
struct Kind;

template <>
struct Kind<int> {
  static constexpr const char* kName = "a whole number from 0 to 2^31 - 1";
  static bool holds(const json& value) {
    const auto size = as_size(value);
    return size && *size <= std::numeric_limits<int>::max();
  }
};

template <>
struct Kind<float> {
  static constexpr const char* kName = "a finite number";
  static bool holds(const json& value) {
    return value.is_number() && std::abs(value.get<double>()) <= std::numeric_limits<float>::max();
  }
};

template <>
struct Kind<bool> {
  static constexpr const char* kName = "true or false";
  static bool holds(const json& value) { return value.is_boolean(); }
};

template <>
struct Kind<std::string> {
  static constexpr const char* kName = "a string";
  static bool holds(const json& value) { return value.is_string(); }
};

template <typename T>
struct Kind<std::vector<T>> {
  static constexpr const char* kName =
      std::is_same_v<T, int> ? "a list of whole numbers" : "a list of strings";
  static bool holds(const json& value) {
    return value.is_array() && std::all_of(value.begin(), value.end(), Kind<T>::holds);
  }
};

}  // namespace

Config::Config(std::filesystem::path path)
    : path_(std::move(path)), root_(std::make_shared<json>(read_json_object(File(path_)))) {}

Config::Config(std::filesystem::path name, std::string_view text)
    : path_(std::move(name)), root_(std::make_shared<json>(parse_json_object(path_, text))) {}

const json* Config::lookup(std::string_view key) const {
  if (key.empty()) return nullptr;
  if (overrides_ != nullptr && child(*overrides_, key.substr(0, key.find('.'))) != nullptr) {
    return descend(*overrides_, key);
  }
  const json* const inner = descend(*root_, fmt::format("text_config.{}", key));
  if (inner != nullptr && !inner->is_null()) return inner;
  const json* const outer = descend(*root_, key);
  return outer != nullptr ? outer : inner;
}

Config Config::part(const json& value, std::string_view key) const {
  Config part = *this;
  part.root_ = {root_, &value};
  part.overrides_ = nullptr;
  part.prefix_ = fmt::format("{}{}.", prefix_, key);
  return part;
}

Config Config::of_layer(int layer) const {
  Config config = *this;
  const json* const layers = lookup("per_layer_config");
  if (layers == nullptr || !layers->is_object()) return config;
  for (const auto& [number, overrides] : layers->items()) {
    // Transformers pads the numbers with zeros.
    if (number == fmt::format("{:0{}}", layer, number.size())) config.overrides_ = &overrides;
  }
  return config;
}

std::optional<Config> Config::section(std::string_view key) const {
  for (const json* const value : {descend(*root_, key), lookup(key)}) {
    if (value != nullptr && !value->empty()) return part(*value, key);
  }
  return std::nullopt;
}

std::vector<Config> Config::entries(std::string_view key,
                                    const std::function<bool(std::string_view)>& wanted) const {
  if (!has(key)) return {};
  if (!lookup(key)->is_structured()) refuse(key, "an object or a list");
  std::vector<Config> entries;
  for (const auto& [name, value] : lookup(key)->items()) {
    if (wanted && !wanted(name)) continue;
    if (!value.is_object()) {
      fail_in<ArgumentError>(path_, "{}{}.{}: expected an object, got {}", prefix_, key, name,
                             excerpt(value));
    }
    entries.push_back(part(value, fmt::format("{}.{}", key, name)));
  }
  return entries;
}

bool Config::has(std::string_view key) const {
  const json* const value = lookup(key);
  return value != nullptr && !value->is_null();
}

bool Config::is_on(std::string_view key) const { return has(key) && *lookup(key) != false; }

bool Config::says(std::string_view key, std::string_view word) const {
  const json* const value = lookup(key);
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return value != nullptr && value->is_string() &&
         std::ranges::equal(value->get_ref<const std::string&>(), word, {}, lower, lower);
}

std::optional<int> Config::length(std::string_view key) const {
  const json* const value = lookup(key);
  if (value == nullptr || !value->is_array()) return std::nullopt;
  return static_cast<int>(value->size());
}

std::string_view Config::key_among(const Synonyms& synonyms) const {
  if (synonyms.empty()) return {};
  return std::ranges::max(synonyms, {}, [&](std::string_view key) {
    return std::pair(has(key), lookup(key) != nullptr);
  });
}

std::string Config::key_at(std::string_view key, int layer) const {
  const std::optional<int> count = length(key);
  if (!count) return std::string(key);
  if (layer >= *count) {
    fail_in(path_, "{}: expected an entry for layer {}, got a list of {}", key, layer, *count);
  }
  return fmt::format("{}.{}", key, layer);
}

std::string Config::outer_model_type() const {
  const json* const value = child(*root_, "model_type");
  return value != nullptr && value->is_string() ? value->get<std::string>() : std::string();
}

template <typename T>
std::optional<T> Config::find(std::string_view key) const {
  const json* const value = lookup(key);
  if (value == nullptr || value->is_null()) return std::nullopt;
  if (!Kind<T>::holds(*value)) {
    fail_in(path_, "{}{}: expected {}, got {}", prefix_, key, Kind<T>::kName, excerpt(*value));
  }
  return value->get<T>();
}

template std::optional<int> Config::find(std::string_view) const;
template std::optional<float> Config::find(std::string_view) const;
template std::optional<bool> Config::find(std::string_view) const;
template std::optional<std::string> Config::find(std::string_view) const;
template std::optional<std::vector<int>> Config::find(std::string_view) const;
template std::optional<std::vector<std::string>> Config::find(std::string_view) const;

int Config::size(const Synonyms& synonyms, std::optional<int> layer) const {
  for (const std::string_view synonym : synonyms) {
    const std::string key = layer ? key_at(synonym, *layer) : std::string(synonym);
    const std::optional<int> value = find<int>(key);
    if (value == 0) fail_in(path_, "{}: expected a whole number from 1 up, got 0", key);
    if (value) return *value;
  }
  fail_in(path_, "{}: expected a whole number, got none", fmt::join(synonyms, " or "));
}

void Config::require_if_present(std::string_view key, std::string_view value) const {
  if (has(key) && find<std::string>(key) != value) refuse(key, value);
}

void Config::refuse(std::string_view key, std::string_view expected) const {
  const json* const value = lookup(key);
  fail_in<ArgumentError>(path_, "{}{}: expected {}, got {}", prefix_, key, expected,
                         value == nullptr ? "none" : excerpt(*value));
}

}  // namespace moefuse::checkpoint
