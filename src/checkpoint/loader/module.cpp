#include "checkpoint/loader/module.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>
#include <vector>

namespace moefuse::checkpoint {
namespace {

// The names that the tensor may have, the usual one first.
std::vector<std::string> spellings(const std::string& name, std::string_view word) {
  if (name.ends_with(".weight")) return {fmt::format("{}{}", stem_of(name), word)};
  if (word == "weight") return {name, name + ".weight"};
  constexpr std::string_view kPrefix = "weight_";
  const std::string_view bare = word.substr(word.starts_with(kPrefix) ? kPrefix.size() : 0);
  return {fmt::format("{}_{}", name, bare), fmt::format("{}_{}", name, word),
          fmt::format("{}.{}", name, word)};
}

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

void require_shape(const StoredTensor& tensor, const Shape& shape, std::string_view source) {
  if (tensor.shape == shape) return;
  fail_in(tensor.file->path(), "{}: expected shape [{}] from {}, got [{}]", tensor.name,
          fmt::join(shape, ", "), source, fmt::join(tensor.shape, ", "));
}

std::string_view stem_of(std::string_view name) {
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.') + 1) : name;
}

Module::Module(Store& store, std::string name, std::int64_t count, std::int64_t index)
    : store_(store), name_(std::move(name)), count_(count), index_(index) {}

const StoredTensor* Module::peek(const Synonyms& words) const {
  for (const std::string_view word : words) {
    for (const std::string& name : spellings(name_, word)) {
      if (store_.contains(name)) return &store_.look_at(name);
    }
  }
  return nullptr;
}

const StoredTensor* Module::find(const Synonyms& words) const {
  const StoredTensor* const tensor = peek(words);
  return tensor != nullptr ? &store_.take(tensor->name) : nullptr;
}

const StoredTensor& Module::take(const Synonyms& words, std::string_view usual) const {
  const StoredTensor* const tensor = find(words);
  return tensor != nullptr ? *tensor : store_.take(spellings(name_, usual).front());
}

const StoredTensor* Module::find_codes() const {
  return find({"weight_packed", "qweight", "blocks", "weight"});
}

Shape Module::stored_shape(Shape shape) const {
  if (is_stacked()) shape.insert(shape.begin(), count_);
  return shape;
}

StoredTensor Module::own(const StoredTensor& tensor) const {
  if (!is_stacked()) return tensor;
  StoredTensor part = tensor;
  part.bytes /= count_;
  part.offset += index_ * part.bytes;
  return part;
}

StoredTensor Module::part(const StoredTensor& tensor, const Shape& shape,
                          std::string_view source) const {
  require_shape(tensor, stored_shape(shape), source);
  return own(tensor);
}

std::optional<StoredTensor> Module::grid(const StoredTensor& tensor, std::int64_t rows,
                                         std::int64_t columns) const {
  const Shape usual = stored_shape({rows, columns});
  // Transformers and ModelOpt drop axes of size 1, and ModelOpt adds some to the scales of blocks.
  const bool is_squeezed =
      tensor.shape.size() < usual.size() && without_ones(tensor.shape) == without_ones(usual);
  if (tensor.shape == usual || is_squeezed || tensor.shape == stored_shape({rows, 1, columns, 1})) {
    return own(tensor);
  }
  // ModelOpt gives a whole stack one scale.
  const bool is_single = tensor.shape.size() <= 1 && without_ones(tensor.shape).empty();
  return rows * columns == 1 && is_single ? std::optional(tensor) : std::nullopt;
}

}  // namespace moefuse::checkpoint
