// The quantization_config that the compressed-tensors library writes, which is `options` here.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "checkpoint/families/description.h"

namespace moefuse::checkpoint {
namespace {

// A value of the key "format", and what it holds where a group does not say.
struct Container {
  std::string_view name;
  // Empty if it may be either.
  std::string_view type;
  int bits;
  // Each code has a byte, however few its bits.
  bool is_unpacked = false;
};

constexpr auto kContainers = std::to_array<Container>({{"float-quantized", "float", 8},
                                                       {"int-quantized", "int", 8, true},
                                                       {"naive-quantized", "", 8, true},
                                                       {"pack-quantized", "int", 4},
                                                       {"mxfp4-pack-quantized", "float", 4},
                                                       {"nvfp4-pack-quantized", "float", 4},
                                                       {"mxfp8-quantized", "float", 8},
                                                       {"mixed-precision", "", 8}});

const Container& read_container(const Config& config) {
  const auto name = config.option<std::string>("format", {});
  std::vector<std::string_view> names;
  for (const Container& container : kContainers) {
    if (name == names.emplace_back(container.name)) return container;
  }
  config.refuse("format", fmt::format("one of {}", fmt::join(names, ", ")));
}

// Those of the entries whose targets might include a module of the MoE block.
std::vector<Config> that_may_apply(std::vector<Config> entries, int layer) {
  std::erase_if(entries, [&](const Config& entry) {
    const auto targets = entry.option<std::vector<std::string>>("targets", {});
    const auto applies = [&](const std::string& target) { return may_match_block(target, layer); };
    return !targets.empty() && std::ranges::none_of(targets, applies);
  });
  return entries;
}

// The locations that are left act on attention, or are already multiplied into the weights.
void require_folded_transforms(const Config& transforms, int layer) {
  if (!transforms.has("config_groups")) transforms.refuse("config_groups", "an object");
  for (const Config& scheme : transforms.entries("config_groups")) {
    if (!scheme.has("apply")) scheme.refuse("apply", "a list");
    for (const Config& use : that_may_apply(scheme.entries("apply"), layer)) {
      constexpr std::array kHarmless = {"weight_input", "weight_output", "q_attn", "k_cache"};
      if (std::ranges::count(kHarmless, use.option<std::string>("location", {})) == 0) {
        use.refuse("location", "weight_input or weight_output, as activations are not transformed");
      }
    }
  }
}

Recipe read_inputs(const Config& group) {
  if (group.has("output_activations")) group.refuse("output_activations", "null");
  const std::optional<Config> inputs = group.section("input_activations");
  if (!inputs) return {};
  const char* const type = inputs->says("type", "float") ? "FP" : "INT";
  return {.type = fmt::format("{}{}", type, inputs->option("num_bits", 8, 8)),
          // "local" is dynamic under one static scale.
          .is_static = !inputs->is_on("dynamic") || inputs->says("dynamic", "local"),
          .group = inputs->says("strategy", "group") ? inputs->option("group_size", 0) : 0,
          .has_powers_of_two = inputs->says("scale_dtype", "torch.uint8")};
}

std::string_view read_format(const Config& group, const Container& container) {
  const std::string usual(container.type.empty() ? "int" : container.type);
  if (!container.type.empty()) group.require_if_present("weights.type", usual);
  const auto type = group.option("weights.type", usual, usual);
  if (type != "int" && type != "float") group.refuse("weights.type", "int or float");
  const int bits = group.option("weights.num_bits", container.bits, container.bits);
  if (bits != 4 && bits != 8) group.refuse("weights.num_bits", "4 or 8");
  if (type == "int") return bits == 8 || container.is_unpacked ? "int8" : "int4";
  if (bits == 8) return "fp8";
  const bool is_nvfp4 =
      container.name.starts_with("nvfp4") || group.says("weights.strategy", "tensor_group");
  return is_nvfp4 ? "nvfp4" : "mxfp4";
}

std::optional<ScaleBlock> read_strategy(const Config& group, std::string_view format) {
  if (format == "nvfp4") {
    group.require_value("weights.group_size", kFp8ScaleColumns);
    return std::nullopt;
  }
  const auto strategy = group.option<std::string>("weights.strategy", "group", "group");
  if (strategy == "block") return read_scale_block(group, "weights.block_structure");
  if (strategy == "channel") return ScaleBlock{.rows = 1};
  if (strategy == "group") return read_group(group, "weights.group_size");
  if (strategy != "tensor") group.refuse("weights.strategy", "block, group, channel or tensor");
  return ScaleBlock{};
}

Scheme read_scheme(const Config& group, const Container& container) {
  const std::string_view format = read_format(group, container);
  const bool is_symmetric = group.option("weights.symmetric", true, true);
  if (!is_symmetric && format != "int4") {
    group.refuse("weights.symmetric", "true, as only packed INT4 has zero points");
  }
  if (group.is_on("weights.dynamic")) group.refuse("weights.dynamic", "false");
  constexpr std::string_view kOrder = "weights.actorder";
  if (group.is_on(kOrder) && !group.says(kOrder, "weight") && !group.says(kOrder, "static")) {
    group.refuse(kOrder, "weight or null, as inputs are not reordered (desc_act)");
  }
  return {.format = format,
          .block = read_strategy(group, format),
          .needs_zero_points = !is_symmetric,
          .recipe = read_inputs(group)};
}

}  // namespace

Quantisation read_compressed_tensors(const Config& options, int layer) {
  Quantisation quantisation{.global_scale_word = "weight_global_scale"};
  const std::vector<Config> groups = options.entries("config_groups");
  // A model that was only pruned or rotated.
  if (groups.empty() && options.says("format", "dense")) return quantisation;
  if (groups.empty()) quantisation.schemes = {read_scheme(options, read_container(options))};
  for (const Config& group : that_may_apply(groups, layer)) {
    const Container& container = read_container(group.has("format") ? group : options);
    quantisation.schemes.push_back(read_scheme(group, container));
    if (container.name.ends_with("pack-quantized")) quantisation.codes_word = "weight_packed";
  }
  return quantisation;
}

void require_plain_modules(const Config& options, const Description& description) {
  if (const auto transforms = options.section("transform_config")) {
    require_folded_transforms(*transforms, description.layer);
  }
  options.require_if_present("sparsity_config.format", "dense");
  if (options.section("moe_sparsity_config")) {
    const int kept = description.routing.num_experts - description.identity_experts;
    options.require_value(options.key_at("moe_sparsity_config.num_experts", description.layer),
                          kept);
  }
}

}  // namespace moefuse::checkpoint
