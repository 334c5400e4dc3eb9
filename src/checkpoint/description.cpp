#include "checkpoint/description.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string>

#include "checkpoint/file.h"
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

int choose_layer(const Config& config, const Family& family, std::optional<int> layer) {
  const int count = config.size({"num_hidden_layers"});
  if (count > kMaxLayers) config.refuse("num_hidden_layers", fmt::format("at most {}", kMaxLayers));
  const std::vector<int> layers = family.moe_layers(config, count);
  if (layers.empty()) {
    fail_in<ArgumentError>(config.path(), "expected an MoE layer, got {} dense ones", count);
  }
  if (!layer) return layers.front();
  if (!std::ranges::binary_search(layers, *layer)) {
    fail("layer: expected an MoE layer of {} ({}), got {}, which {}",
         config.path().parent_path().string(), as_ranges(layers), *layer,
         *layer >= 0 && *layer < count ? "is dense" : "does not exist");
  }
  return *layer;
}

void require_if_present(const Config& config, std::string_view key, std::string_view value) {
  if (config.has(key) && config.find<std::string>(key) != value) config.refuse(key, value);
}

// Each tensor's own dtype says whether it is quantised. This refuses the schemes that differ.
void check_quantisation(const Config& config) {
  if (!config.has("quantization_config")) return;
  constexpr std::string_view kMethod = "quantization_config.quant_method";
  constexpr std::string_view kBlock = "quantization_config.weight_block_size";
  if (config.find<std::string>(kMethod) != "fp8") config.refuse(kMethod, "fp8");
  if (config.find<std::vector<int>>(kBlock) != std::vector{kScaleBlock, kScaleBlock}) {
    config.refuse(kBlock, fmt::format("[{0}, {0}]", kScaleBlock));
  }
  require_if_present(config, "quantization_config.fmt", "e4m3");
  require_if_present(config, "quantization_config.activation_scheme", "dynamic");
}

Activation read_activation(const Config& config, const Keys& keys) {
  const auto name = config.option<std::string>(keys.activation, "silu", "silu");
  if (name != "silu" && name != "swish") config.refuse(keys.activation, "silu or swish");
  return {};
}

Routing read_routing(const Config& config, const Family& family) {
  const Keys& keys = family.keys;
  Routing routing = family.routing;
  routing.num_experts = config.size(keys.num_experts);
  routing.top_k = config.size({keys.top_k});
  routing.normalize = config.option(keys.normalize, routing.normalize, false);
  routing.scale = config.option(keys.scale, routing.scale, 1.0F);
  routing.num_groups = config.option(keys.num_groups, routing.num_groups, 1);
  routing.top_groups = config.option(keys.top_groups, routing.top_groups, routing.num_groups);
  // To keep every group is to have none.
  if (routing.num_groups == 1 || routing.top_groups == routing.num_groups) {
    routing.num_groups = routing.top_groups = 1;
  }
  try {
    validate(routing);
  } catch (const ArgumentError& error) {
    fail_in<ArgumentError>(config.path(), "{}", error.what());
  }
  return routing;
}

}  // namespace

Description describe(const Config& config, std::optional<int> layer) {
  const Family& family = find_family(config);
  for (const auto& [key, value] : family.fixed) require_if_present(config, key, value);
  check_quantisation(config);
  const Keys& keys = family.keys;
  const std::int64_t width = config.size({keys.expert_width});
  return {
      .family = family,
      .layer = choose_layer(config, family, layer),
      .routing = read_routing(config, family),
      .activation = read_activation(config, keys),
      .hidden_width = config.size({"hidden_size"}),
      .expert_width = width,
      .shared_width = keys.shared_count.empty() ? 0 : width * config.option(keys.shared_count, 1)};
}

}  // namespace moefuse::checkpoint
