#include "checkpoint/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/json.h"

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

template <>
struct Kind<std::vector<int>> {
  static constexpr const char* kName = "a list of whole numbers";
  static bool holds(const json& value) {
    return value.is_array() && std::all_of(value.begin(), value.end(), Kind<int>::holds);
  }
};

}  // namespace

Config::Config(std::filesystem::path path)
    : path_(std::move(path)), root_(std::make_shared<json>(read_json_object(File(path_)))) {}

Config::Config(std::filesystem::path name, std::string_view text)
    : path_(std::move(name)), root_(std::make_shared<json>(parse_json_object(path_, text))) {}

const json* Config::lookup(std::string_view key) const {
  if (key.empty()) return nullptr;
  const json* const inner = descend(*root_, fmt::format("text_config.{}", key));
  if (inner != nullptr && !inner->is_null()) return inner;
  const json* const outer = descend(*root_, key);
  return outer != nullptr ? outer : inner;
}

bool Config::has(std::string_view key) const {
  const json* const value = lookup(key);
  return value != nullptr && !value->is_null();
}

bool Config::is_on(std::string_view key) const { return has(key) && *lookup(key) != false; }

std::optional<int> Config::length(std::string_view key) const {
  const json* const value = lookup(key);
  if (value == nullptr || !value->is_array()) return std::nullopt;
  return static_cast<int>(value->size());
}

std::string_view Config::key_among(const Synonyms& synonyms) const {
  const auto found = std::ranges::find_if(synonyms, [&](auto key) { return has(key); });
  if (found != synonyms.end()) return *found;
  return synonyms.empty() ? std::string_view() : synonyms.front();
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
    fail_in(path_, "{}: expected {}, got {}", key, Kind<T>::kName, excerpt(*value));
  }
  return value->get<T>();
}

template std::optional<int> Config::find(std::string_view) const;
template std::optional<float> Config::find(std::string_view) const;
template std::optional<bool> Config::find(std::string_view) const;
template std::optional<std::string> Config::find(std::string_view) const;
template std::optional<std::vector<int>> Config::find(std::string_view) const;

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
  fail_in<ArgumentError>(path_, "{}: expected {}, got {}", key, expected,
                         value == nullptr ? "none" : excerpt(*value));
}

}  // namespace moefuse::checkpoint
