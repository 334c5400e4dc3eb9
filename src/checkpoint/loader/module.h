// The stored tensors of one matrix. Writers name them after the unquantised weight: the scales of
// `M.weight` are `M.weight_scale`, and those of a stacked parameter `P` are `P_weight_scale`,
// `P_scale` or `P.weight_scale`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/files/config.h"
#include "checkpoint/files/store.h"

namespace moefuse::checkpoint {

// Throws unless the tensor has the shape, which `source` gave.
void require_shape(const StoredTensor& tensor, const Shape& shape,
                   std::string_view source = "config.json");

// What the names of all of a weight's tensors start with.
std::string_view stem_of(std::string_view name);

class Module {
 public:
  // With a `count`, each tensor has that many experts along its first axis, and this is `index`.
  Module(Store& store, std::string name, std::int64_t count = 0, std::int64_t index = 0);

  const std::string& name() const { return name_; }
  bool is_stacked() const { return count_ != 0; }

  // The tensor with the first of `words` that is there. Null without any.
  const StoredTensor* peek(const Synonyms& words) const;
  // The same, and counts it as used.
  const StoredTensor* find(const Synonyms& words) const;
  // The same, but without any it throws that the one with `usual` is missing.
  const StoredTensor& take(const Synonyms& words, std::string_view usual) const;
  const StoredTensor& take(std::string_view word) const { return take({word}, word); }
  // The tensor that holds the weights or their codes.
  const StoredTensor* find_codes() const;

  // The shape that a tensor has in the file if this expert's part of it has `shape`.
  Shape stored_shape(Shape shape) const;
  // This expert's part, which must have `shape`.
  StoredTensor part(const StoredTensor& tensor, const Shape& shape,
                    std::string_view source = "config.json") const;
  // This expert's part, if it holds a grid of scales in one of the shapes that writers give it.
  std::optional<StoredTensor> grid(const StoredTensor& tensor, std::int64_t rows,
                                   std::int64_t columns) const;

 private:
  StoredTensor own(const StoredTensor& tensor) const;

  Store& store_;
  std::string name_;
  std::int64_t count_;
  std::int64_t index_;
};

}  // namespace moefuse::checkpoint
