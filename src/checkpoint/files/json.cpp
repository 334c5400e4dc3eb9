#include "checkpoint/files/json.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string_view>

namespace moefuse::checkpoint {
namespace {

std::string shortened(std::string text, std::size_t longest) {
  if (text.size() > longest) text.replace(longest, std::string::npos, "...");
  return text;
}

// The length of the string literal that `text` starts with.
std::size_t literal_length(std::string_view text) {
  std::size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

// Quotes the words that Python writes for numbers that are not finite. It also bounds the nesting,
// since printing and copying a parsed value recurse.
std::string make_strict(std::string_view text, const std::filesystem::path& path) {
  constexpr std::array<std::string_view, 3> kWords = {"Infinity", "-Infinity", "NaN"};
  std::string strict;
  strict.reserve(text.size());
  std::int64_t depth = 0;
  while (!text.empty()) {
    const auto* const word =
        std::ranges::find_if(kWords, [&](std::string_view w) { return text.starts_with(w); });
    if (word != kWords.end()) {
      strict += fmt::format("\"{}\"", *word);
      text.remove_prefix(word->size());
      continue;
    }
    const char first = text.front();
    if (first == '}' || first == ']') --depth;
    if ((first == '{' || first == '[') && ++depth > kMaxJsonDepth) {
      fail_in(path, "expected JSON nested at most {} deep, got deeper", kMaxJsonDepth);
    }
    const std::size_t length = first == '"' ? literal_length(text) : 1;
    strict += text.substr(0, length);
    text.remove_prefix(length);
  }
  return strict;
}

// The parser's message without its code, and without its quotation of bytes that may not be text.
std::string reason(const nlohmann::json::exception& error) {
  std::string_view message = error.what();
  message.remove_prefix(message.find(' ') + 1);
  return shortened(std::string(message.substr(0, message.find("; last read"))), 200);
}

nlohmann::json parse_object(const std::filesystem::path& path, std::string_view text,
                            const nlohmann::json::parser_callback_t& keeps) {
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(make_strict(text, path), keeps);
  } catch (const nlohmann::json::exception& error) {
    fail_in(path, "expected JSON in UTF-8, got: {}", reason(error));
  }
  if (!value.is_object()) fail_in(path, "expected a JSON object, got {}", excerpt(value));
  return value;
}

nlohmann::json parse_range(const File& file, std::int64_t offset, std::int64_t bytes,
                           std::int64_t most, const nlohmann::json::parser_callback_t& keeps) {
  if (bytes > most) fail_in(file.path(), "expected at most {} bytes of JSON, got {}", most, bytes);
  const std::shared_ptr<void> text = file.map(offset, bytes);
  return parse_object(
      file.path(), {static_cast<const char*>(text.get()), static_cast<std::size_t>(bytes)}, keeps);
}

}  // namespace

nlohmann::json parse_json_object(const std::filesystem::path& path, std::string_view text) {
  return parse_object(path, text, nullptr);
}

nlohmann::json read_json_object(const File& file, std::int64_t offset, std::int64_t bytes) {
  return parse_range(file, offset, bytes, kMaxJsonBytes, nullptr);
}

nlohmann::json read_json_index(const File& file, std::string_view key, const VisitMember& visit) {
  using nlohmann::json;
  bool is_inside = false;
  std::optional<std::string> name;
  const auto keeps = [&](int depth, json::parse_event_t event, const json& parsed) {
    const bool is_key = event == json::parse_event_t::key;
    if (depth == 1 && is_key) is_inside = parsed.get_ref<const std::string&>() == key;
    if (depth != 2 || !is_inside) return true;
    if (is_key) {
      name = parsed.get<std::string>();
    } else if (name) {
      visit(*name, event == json::parse_event_t::value         ? parsed
                   : event == json::parse_event_t::array_start ? json::array()
                                                               : json::object());
      name.reset();
    }
    return !is_key;
  };
  return parse_range(file, 0, file.size(), kMaxIndexBytes, keeps);
}

nlohmann::json read_json_object(const File& file) { return read_json_object(file, 0, file.size()); }

std::optional<std::int64_t> as_size(const nlohmann::json& value) {
  if (!value.is_number()) return std::nullopt;
  // Some tools write 8 as 8.0. Below 2^53 a double holds every whole number.
  const auto number = value.get<double>();
  if (number < 0 || number >= 0x1p53 || number != std::floor(number)) return std::nullopt;
  return static_cast<std::int64_t>(number);
}

std::string excerpt(const nlohmann::json& value) {
  return shortened(value.dump(-1, ' ', /*ensure_ascii=*/true), 80);
}

}  // namespace moefuse::checkpoint
