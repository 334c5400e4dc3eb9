#include "checkpoint/loader/checkpoint.h"

#include "checkpoint/loader/adapter.h"
#include "checkpoint/loader/layer_reader.h"
#include "core/parts.h"
#include "core/validate.h"
#include "moefuse/layer.h"

namespace moefuse {
namespace checkpoint {
namespace {

namespace fs = std::filesystem;

// Transformers would load the file that this key names.
void require_usual_file_names(const Config& config) {
  constexpr std::string_view kKey = "transformers_weights";
  const auto name = config.find<std::string>(kKey);
  if (name && name != kSingleFile && name != kIndexFile) {
    config.refuse(kKey, fmt::format("{} or {}", kSingleFile, kIndexFile));
  }
}

// Other widths are padded, but these are the caller's.
void require_usable_hidden_width(const Config& config, const Description& description) {
  const std::string multiple = fmt::format("a multiple of {}", kWidthMultiple);
  if (description.hidden_width % kWidthMultiple != 0) config.refuse("hidden_size", multiple);
  if (description.latent_width % kWidthMultiple != 0) {
    config.refuse(description.family.keys.latent_width, multiple);
  }
}

Description describe_folder(const fs::path& folder, std::optional<int> layer) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    fail_in(folder, "expected a checkpoint folder, with config.json in it, got {}",
            error ? "nothing: " + error.message() : "a file");
  }
  const Config config(folder / "config.json");
  Description description = describe(config, layer);
  description.quantisation = read_quantisation(config, description);
  require_usable_hidden_width(config, description);
  require_usual_file_names(config);
  require_no_adapter(folder, description.layer);
  return description;
}

LayerSpec checked_shapes(const fs::path& folder, LayerReader& reader) {
  LayerSpec shapes = reader.read(std::nullopt);
  reader.require_all_read();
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
  LayerReader reader(description, folder);
  return {.family = std::string(description.family.model_types.front()),
          .layer = description.layer,
          .is_latent = description.latent_width != 0,
          .shapes = checked_shapes(folder, reader),
          .recipes = reader.recipes(),
          .expert_width = description.expert_width,
          .shared_width = description.shared_width};
}

LayerSpec load_layer(const fs::path& folder, std::optional<int> layer, Device device, Rank rank,
                     std::optional<ActivationFormat> activations) {
  const Description description = describe_folder(folder, layer);
  LayerReader reader(description, folder);
  // Finds any fault before gigabytes are copied.
  validate(with_activations(checked_shapes(folder, reader), activations));
  return with_activations(reader.read(device, rank), activations);
}

std::vector<std::string> files_for_layer(const fs::path& folder, std::optional<int> layer) {
  const Description description = describe_folder(folder, layer);
  if (!is_present(folder / kIndexFile)) return {kSingleFile};
  const std::set<std::string> files = LayerReader(description, folder).files();
  return {files.begin(), files.end()};
}

}  // namespace checkpoint

LayerSpec load_shard(const std::filesystem::path& folder, Rank rank, std::optional<int> layer,
                     Device device, std::optional<ActivationFormat> activations) {
  return checkpoint::load_layer(folder, layer, device, rank, activations);
}

Layer Layer::from_pretrained(const std::filesystem::path& folder, std::optional<int> layer,
                             Device device, std::optional<ActivationFormat> activations) {
  return Layer(checkpoint::load_layer(folder, layer, device, {}, activations));
}

}  // namespace moefuse
