#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/description.h"
#include "checkpoint/stack.h"
#include "checkpoint/store.h"

namespace moefuse::checkpoint {

// The tensors of one MoE block, under whichever of its family's layouts the store has.
class Block {
 public:
  Block(const Description& description, Store& store);

  // What all of its tensors' names start with.
  const std::string& prefix() const { return prefix_; }

  // Checks each tensor against the description. Without a device, it gives shapes alone.
  LayerSpec read(std::optional<Device> device) const;

 private:
  const StoredTensor& take(std::string_view name, const Shape& shape) const;
  Stack projection(const ExpertNames& names, bool down, std::int64_t count,
                   std::int64_t width) const;
  Stack scales_of(const Stack& weights) const;
  ExpertsSpec read_experts(const ExpertNames& names, std::int64_t count, std::int64_t width,
                           std::optional<Device> device) const;

  const Description& description_;
  Store& store_;
  Layout layout_;
  std::string prefix_;
};

}  // namespace moefuse::checkpoint
