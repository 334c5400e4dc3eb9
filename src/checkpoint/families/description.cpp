#include "checkpoint/families/description.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string>

#include "checkpoint/files/file.h"
#include "core/validate.h"

namespace moefuse::checkpoint {
namespace {

// "0, 3 to 60".
std::string as_ranges(const std::vector<int>& numbers) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(numbers[first])
                                   : fmt::format("{} to {}", numbers[first], numbers[last]));
  }
  return fmt::format("{}", fmt::join(ranges, ", "));
}

int count_layers(const Config& config, const Keys& keys) {
  // Nemotron-H may give nothing but a list of its layers' kinds.
  const std::optional<int> listed = config.length(keys.num_layers.front());
  const int count = listed ? *listed : config.size(keys.num_layers);
  if (count > kMaxLayers) {
    config.refuse(config.key_among(keys.num_layers), fmt::format("at most {}", kMaxLayers));
  }
  return count;
}

int choose_layer(const Config& config, const Family& family, std::optional<int> layer) {
  const int count = count_layers(config, family.keys);
  std::vector<int> layers;
  for (int index = 0; index < count; ++index) {
    if (family.is_moe(config, index)) layers.push_back(index);
  }
  if (layers.empty()) {
    fail_in<ArgumentError>(config.path(), "expected an MoE layer, got {} dense ones", count);
  }
  if (!layer) return layers.front();
  const int drafts = config.option(config.key_among(family.keys.draft_layers), 0);
  for (int index = 0; index < std::min(drafts, kMaxLayers); ++index) {
    layers.push_back(count + index);
  }
  if (!std::ranges::binary_search(layers, *layer)) {
    fail("layer: expected an MoE layer of {} ({}), got {}, which {}",
         config.path().parent_path().string(), as_ranges(layers), *layer,
         *layer >= 0 && *layer < count ? "is dense" : "does not exist");
  }
  return *layer;
}

void check_options(const Config& config, const Family& family) {
  for (const auto& [key, value] : family.fixed) config.require_if_present(key, value);
  for (const auto& [key, feature] : family.unimplemented) {
    if (config.is_on(key)) config.refuse(key, fmt::format("none, as {}", feature));
  }
}

void check_activation_name(const Config& config, const Family& family) {
  const std::string_view key = family.keys.activation;
  const ActivationKind kind = family.activation.kind;
  if (kind == ActivationKind::kSwiGlu) {
    const auto name = config.option<std::string>(key, "silu", "silu");
    if (name != "silu" && name != "swish") config.refuse(key, "silu or swish");
  } else {
    config.require_if_present(key, kind == ActivationKind::kRelu2 ? "relu2" : "gelu_pytorch_tanh");
  }
}

Activation read_activation(const Config& config, const Family& family, std::string_view clamp_key,
                           int layer) {
  check_activation_name(config, family);
  Activation activation = family.activation;
  activation.alpha = config.option(family.keys.alpha, activation.alpha, activation.alpha);
  // A limit of 0 is none.
  const float clamp = config.option(config.key_at(clamp_key, layer), activation.clamp.value_or(0));
  activation.clamp = clamp == 0 ? std::nullopt : std::optional(clamp);
  activation.clamp_after = activation.clamp_after && clamp != 0;
  return activation;
}

Routing read_routing(const Config& config, const Family& family, int layer) {
  const Keys& keys = family.keys;
  Routing routing = family.routing;
  routing.num_experts = config.size(keys.num_experts, layer);
  routing.top_k = config.size(keys.top_k, layer);
  routing.normalize = config.option(config.key_among(keys.normalize), routing.normalize, false);
  routing.norm_min = config.option(keys.norm_min, routing.norm_min);
  routing.scale = config.option(keys.scale, routing.scale, 1.0F);
  routing.num_groups = config.option(config.key_among(keys.num_groups), routing.num_groups, 1);
  routing.top_groups = config.option(keys.top_groups, routing.top_groups, routing.num_groups);
  // To keep every group is to have none.
  if (routing.num_groups == 1 || routing.top_groups == routing.num_groups) {
    routing.num_groups = routing.top_groups = 1;
  }
  return routing;
}

std::int64_t read_shared_width(const Config& config, const Family& family, std::int64_t width) {
  const Keys& keys = family.keys;
  if (keys.shared_width.empty()) {
    return width * config.option(config.key_among(keys.shared_count), family.shared_count);
  }
  return config.option(config.key_among(keys.shared_width), 0);
}

// Before any shape is worked out from them.
void check_widths(const Config& config, const Description& description) {
  const Keys& keys = description.family.keys;
  const auto check = [&](std::int64_t width, std::string_view key, std::string_view unit = "") {
    if (width > kMaxWidth) config.refuse(key, fmt::format("at most {}{}", kMaxWidth, unit));
  };
  check(description.hidden_width, "hidden_size");
  check(description.expert_width, config.key_among(keys.expert_width));
  check(description.latent_width, keys.latent_width);
  if (keys.shared_width.empty()) {
    check(description.shared_width, config.key_among(keys.shared_count), " rows in all");
  } else {
    check(description.shared_width, config.key_among(keys.shared_width));
  }
}

}  // namespace

Description describe(const Config& model, std::optional<int> layer) {
  const Family& family = find_family(model);
  const Keys& keys = family.keys;
  const int index = choose_layer(model, family, layer);
  const int draft = index - count_layers(model, keys);
  const Config config = model.of_layer(index);
  check_options(config, family);
  const std::int64_t width = config.size(keys.expert_width);
  const std::string_view shared_clamp = keys.shared_clamp.empty() ? keys.clamp : keys.shared_clamp;
  Description description{.family = family,
                          .layer = index,
                          .draft = draft < 0 ? std::nullopt : std::optional(draft),
                          .routing = read_routing(config, family, index),
                          .activation = read_activation(config, family, keys.clamp, index),
                          .shared_activation = read_activation(config, family, shared_clamp, index),
                          .hidden_width = config.size({"hidden_size"}),
                          .expert_width = width,
                          .latent_width = config.option(keys.latent_width, 0),
                          .shared_width = read_shared_width(config, family, width)};
  check_widths(config, description);
  if (family.adjust != nullptr) family.adjust(config, description);
  try {
    validate(description.routing);
  } catch (const ArgumentError& error) {
    fail_in<ArgumentError>(config.path(), "{}", error.what());
  }
  return description;
}

Layout Description::parts_of(Layout layout) const {
  if (table_rows == 0) layout.table = {};
  if (!has_selection_bias) layout.selection_bias = {};
  if (latent_width == 0) layout.latent = {};
  if (shared_width == 0) layout.latent.shared = {};
  if (shared_width == 0 || latent_width != 0) {
    layout.shared = {};
    layout.shared_gate = {};
  }
  return layout;
}

}  // namespace moefuse::checkpoint
