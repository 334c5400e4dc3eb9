#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "checkpoint/files/file.h"

namespace moefuse::checkpoint {

// The safetensors format's own limit on a header.
inline constexpr std::int64_t kMaxJsonBytes = 100'000'000;
// Kimi-K3 in NVFP4 has an index of about 120 MB.
inline constexpr std::int64_t kMaxIndexBytes = 500'000'000;
inline constexpr int kMaxJsonDepth = 64;

// Python's bare Infinity, -Infinity and NaN are read as strings. Errors name `path`.
nlohmann::json parse_json_object(const std::filesystem::path& path, std::string_view text);
// Parses a range of `file`.
nlohmann::json read_json_object(const File& file, std::int64_t offset, std::int64_t bytes);
nlohmann::json read_json_object(const File& file);

// Parses an index, whose object under `key` is too large to hold: its members go to `visit` in
// turn, and it comes back empty. So does a member that is a list or an object.
using VisitMember = std::function<void(const std::string& name, const nlohmann::json& value)>;
nlohmann::json read_json_index(const File& file, std::string_view key, const VisitMember& visit);

// The value, if it is a whole number from 0 up.
std::optional<std::int64_t> as_size(const nlohmann::json& value);

// The value as a message quotes it, cut short if it is long.
std::string excerpt(const nlohmann::json& value);

}  // namespace moefuse::checkpoint
