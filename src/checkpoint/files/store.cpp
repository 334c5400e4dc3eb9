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

Store::Store(fs::path folder) : folder_(std::move(folder)), listing_(folder_ / kSingleFile) {
  // Like Transformers, this prefers the single file where there are both.
  if (is_present(listing_)) {
    for (const auto& [name, tensor] : headers_[kSingleFile] = read_safetensors_header(listing_)) {
      file_of_.emplace(name, kSingleFile);
    }
    return;
  }
  listing_ = folder_ / kIndexFile;
  if (!is_present(listing_)) {
    fail_in(folder_, "expected {} or {} in this folder, got neither", kSingleFile, kIndexFile);
  }
  read_index();
}

void Store::read_index() {
  const nlohmann::json index = read_json_object(File(listing_));
  const auto files = index.find("weight_map");
  if (files == index.end() || !files->is_object()) {
    fail_in(listing_, "weight_map: expected an object, got {}",
            files == index.end() ? "none" : excerpt(*files));
  }
  for (const auto& [name, file] : files->items()) {
    if (!file.is_string() || !stays_in_folder(file.get<std::string>())) {
      fail_in(listing_, "{}: expected the name of a file inside the folder, got {}", name,
              excerpt(file));
    }
    file_of_.emplace_hint(file_of_.end(), name, file.get<std::string>());
  }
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

const StoredTensor& Store::take(const std::string& name) {
  const auto entry = file_of_.find(name);
  if (entry == file_of_.end()) fail_in(listing_, "the tensor {} is missing", name);
  const std::string& file = entry->second;
  if (!headers_.contains(file)) headers_.emplace(file, read_safetensors_header(folder_ / file));
  const Header& header = headers_.at(file);
  const auto tensor = header.find(name);
  if (tensor == header.end()) {
    fail_in(folder_ / file, "the tensor {} is missing, though the index puts it here", name);
  }
  taken_.insert(name);
  return tensor->second;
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
