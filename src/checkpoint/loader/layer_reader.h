#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/families/description.h"
#include "checkpoint/files/store.h"
#include "checkpoint/loader/checkpoint.h"
#include "checkpoint/loader/stored_experts.h"

namespace moefuse::checkpoint {

// The tensors of one MoE block, under whichever of its family's layouts the store has.
class LayerReader {
 public:
  LayerReader(const Description& description, const std::filesystem::path& folder);

  // The files that hold its tensors, relative to the folder.
  std::set<std::string> files() const;

  // Checks each tensor against the description. Without a device, it gives shapes alone.
  // Other ranks' experts are checked and not read.
  LayerSpec read(std::optional<Device> device, Rank rank = {});
  // These two are for after `read`. The first throws if the block has a tensor that it did not use.
  void require_all_read() const;
  Recipes recipes() const;

 private:
  // Routed experts, or the shared one.
  struct StoredBank {
    const ExpertNames& names;
    bool has_gate = true;
    std::int64_t count = 1;
    std::int64_t width = 0;
    // Transformers 5.17 gives identity experts gate and up matrices, which nothing reads.
    std::int64_t spare = 0;
  };

  std::set<std::string> prefixes_of(const Layout& layout) const;
  std::string full_name(const Layout& layout, std::string_view name, std::int64_t expert = 0) const;
  const StoredTensor& take(std::string_view name, const Shape& shape);
  std::optional<Tensor> read_floats(std::string_view name, const Dims& shape,
                                    std::optional<Device> device);
  std::optional<Tensor> read_linear(std::string_view name, std::int64_t rows,
                                    std::optional<Device> device);
  Module module_of(const StoredBank& bank, std::string_view name, std::int64_t expert);
  bool is_transposed(const StoredBank& bank, std::int64_t rows, std::int64_t hidden);
  StoredExperts take_experts(const StoredBank& bank);
  Tensor read_router(std::optional<Device> device);
  Tensor read_selection_bias(std::optional<Device> device);
  void leave_what_is_not_the_layers();

  const Description& description_;
  Store store_;
  // What the names in the decoder layer start with.
  std::string layer_;
  // The family's, and the part of it that config.json gives this layer.
  Layout whole_layout_;
  Layout layout_;
  // Found by the first `read`.
  std::optional<StoredExperts> routed_;
  std::optional<StoredExperts> shared_;
};

}  // namespace moefuse::checkpoint
