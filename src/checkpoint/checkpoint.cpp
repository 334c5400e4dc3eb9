#include "checkpoint/checkpoint.h"

#include "checkpoint/block.h"
#include "core/validate.h"
#include "moefuse/layer.h"

namespace moefuse {
namespace checkpoint {
namespace {

namespace fs = std::filesystem;

Description describe_folder(const fs::path& folder, std::optional<int> layer) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    fail_in(folder, "expected a checkpoint folder, with config.json in it, got {}",
            error ? "nothing: " + error.message() : "a file");
  }
  const Config config(folder / "config.json");
  Description description = describe(config, layer);
  description.quantisation = read_quantisation(config);
  return description;
}

LayerSpec checked_shapes(const fs::path& folder, const Block& block, const Store& store) {
  LayerSpec shapes = block.read(std::nullopt);
  for (const std::string& prefix : block.prefixes()) store.require_all_taken(prefix);
  try {
    validate(shapes);
  } catch (const ArgumentError& error) {
    fail_in<ArgumentError>(folder, "{}", error.what());
  }
  return shapes;
}

}  // namespace

LayerInfo inspect_layer(const fs::path& folder, std::optional<int> layer) {
  const Description description = describe_folder(folder, layer);
  Store store(folder);
  return {.family = std::string(description.family.model_types.front()),
          .layer = description.layer,
          .is_latent = description.latent_width != 0,
          .shapes = checked_shapes(folder, Block(description, store), store)};
}

LayerSpec load_layer(const fs::path& folder, std::optional<int> layer, Device device, Rank rank) {
  const Description description = describe_folder(folder, layer);
  Store store(folder);
  const Block block(description, store);
  // Finds any fault before gigabytes are copied.
  checked_shapes(folder, block, store);
  return block.read(device, rank);
}

std::vector<std::string> files_for_layer(const fs::path& folder, std::optional<int> layer) {
  const Description description = describe_folder(folder, layer);
  if (!is_present(folder / kIndexFile)) return {kSingleFile};
  Store store(folder);
  std::set<std::string> files;
  for (const std::string& prefix : Block(description, store).prefixes()) {
    files.merge(store.files_under(prefix));
  }
  return {files.begin(), files.end()};
}

}  // namespace checkpoint

LayerSpec load_shard(const std::filesystem::path& folder, Rank rank, std::optional<int> layer,
                     Device device) {
  return checkpoint::load_layer(folder, layer, device, rank);
}

Layer Layer::from_pretrained(const std::filesystem::path& folder, std::optional<int> layer,
                             Device device) {
  return Layer(checkpoint::load_layer(folder, layer, device));
}

}  // namespace moefuse
