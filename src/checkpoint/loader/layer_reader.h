#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/families/description.h"
#include "checkpoint/files/store.h"
#include "checkpoint/loader/matrix.h"
#include "checkpoint/loader/stack.h"
#include "moefuse/distributed.h"

namespace moefuse::checkpoint {

// The tensors of one MoE block, under whichever of its family's layouts the store has.
class LayerReader {
 public:
  LayerReader(const Description& description, Store& store);

  // What its tensors' names start with.
  std::set<std::string> prefixes() const { return prefixes_of(layout_); }

  // Checks each tensor against the description. Without a device, it gives shapes alone.
  // Other ranks' experts are checked and not read.
  LayerSpec read(std::optional<Device> device, Rank rank = {}) const;
  // Throws if the store has a tensor of the block that `read` had no use for.
  void require_all_read() const;

 private:
  // Routed experts, or the shared one.
  struct StoredBank {
    const ExpertNames& names;
    const Activation& activation;
    std::int64_t count = 1;
    std::int64_t width = 0;
    // Transformers 5.17 gives identity experts gate and up matrices, which nothing reads.
    std::int64_t spare = 0;
    // Those that are read.
    ExpertRange own = {0, 1};
  };

  std::set<std::string> prefixes_of(const Layout& layout) const;
  std::string full_name(const Layout& layout, std::string_view name, std::int64_t expert = 0) const;
  const StoredTensor& take(std::string_view name, const Shape& shape) const;
  std::optional<Tensor> read_floats(std::string_view name, const Dims& shape,
                                    std::optional<Device> device) const;
  std::vector<Matrix> take_matrices(const StoredBank& bank,
                                    const std::vector<std::string_view>& names,
                                    const Shape& shape) const;
  ExpertsSpec read_experts(const StoredBank& bank, std::optional<Device> device) const;
  Tensor read_router(std::optional<Device> device) const;
  Tensor read_selection_bias(std::optional<Device> device) const;

  const Description& description_;
  Store& store_;
  // What the names in the decoder layer start with.
  std::string layer_;
  // The family's, and the part of it that config.json gives this layer.
  Layout whole_layout_;
  Layout layout_;
};

}  // namespace moefuse::checkpoint
