#include "checkpoint/files/store.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/files/json.h"

namespace moefuse::checkpoint {
namespace {

namespace fs = std::filesystem;

// Judged by the name alone, because in a hub cache every file is a link out of the folder.
bool stays_in_folder(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

template <typename Map, typename Visit>
void for_each_under(const Map& map, std::string_view prefix, const Visit& visit) {
  for (auto at = map.lower_bound(prefix); at != map.end() && at->first.starts_with(prefix); ++at) {
    visit(at->first, at->second);
  }
}

}  // namespace

Store::Store(fs::path folder, std::vector<std::string> prefixes)
    : folder_(std::move(folder)), prefixes_(std::move(prefixes)), listing_(folder_ / kSingleFile) {
  // Like Transformers, this prefers the single file where there are both.
  if (is_present(listing_)) {
    for (const auto& [name, tensor] : open(kSingleFile)) file_of_.emplace(name, kSingleFile);
    return;
  }
  listing_ = folder_ / kIndexFile;
  if (!is_present(listing_)) {
    fail_in(folder_, "expected {} or {} in this folder, got neither", kSingleFile, kIndexFile);
  }
  read_index();
}

bool Store::is_wanted(std::string_view name) const {
  return std::ranges::any_of(prefixes_, [&](const std::string& p) { return name.starts_with(p); });
}

void Store::read_index() {
  constexpr const char* kKey = "weight_map";
  const auto add = [&](const std::string& name, const nlohmann::json& file) {
    if (!file.is_string() || !stays_in_folder(file.get<std::string>())) {
      fail_in(listing_, "{}: expected the name of a file inside the folder, got {}", name,
              excerpt(file));
    }
    if (is_wanted(name)) file_of_[name] = file.get<std::string>();
  };
  const nlohmann::json index = read_json_index(File(listing_), kKey, add);
  const auto files = index.find(kKey);
  if (files == index.end() || !files->is_object()) {
    fail_in(listing_, "{}: expected an object, got {}", kKey,
            files == index.end() ? "none" : excerpt(*files));
  }
}

const Header& Store::open(const std::string& file) {
  if (!headers_.contains(file)) {
    Header header = read_safetensors_header(folder_ / file);
    std::erase_if(header, [&](const auto& entry) { return !is_wanted(entry.first); });
    headers_.emplace(file, std::move(header));
  }
  return headers_.at(file);
}

bool Store::has_names_under(std::string_view prefix) const {
  const auto first = file_of_.lower_bound(prefix);
  return first != file_of_.end() && first->first.starts_with(prefix);
}

std::set<std::string> Store::files_under(std::string_view prefix) const {
  std::set<std::string> files;
  for_each_under(file_of_, prefix, [&](const auto&, const auto& file) { files.insert(file); });
  if (files.empty()) fail_in(listing_, "expected tensors named {}*, got none", prefix);
  return files;
}

const StoredTensor& Store::look_at(const std::string& name) {
  const auto entry = file_of_.find(name);
  if (entry == file_of_.end()) fail_in(listing_, "the tensor {} is missing", name);
  const std::string& file = entry->second;
  const Header& header = open(file);
  const auto tensor = header.find(name);
  if (tensor == header.end()) {
    fail_in(folder_ / file, "the tensor {} is missing, though the index puts it here", name);
  }
  return tensor->second;
}

const StoredTensor& Store::take(const std::string& name) {
  taken_.insert(name);
  return look_at(name);
}

void Store::leave(std::string_view prefix) {
  for_each_under(file_of_, prefix, [&](const auto& name, const auto&) { taken_.insert(name); });
}

void Store::require_all_taken(std::string_view prefix) const {
  const auto require = [&](const std::string& name, const std::string& file) {
    if (taken_.contains(name)) return;
    fail_in(folder_ / file,
            "{} is in the MoE block, but the layer that config.json describes has no use for it",
            name);
  };
  for_each_under(file_of_, prefix, require);
  // A shard can hold more than the index lists.
  for (const auto& shard : headers_) {
    for_each_under(shard.second, prefix,
                   [&](const auto& name, const auto&) { require(name, shard.first); });
  }
}

}  // namespace moefuse::checkpoint
