#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "checkpoint/families/description.h"

namespace moefuse::checkpoint {
namespace {

// A target is a module's name, its class, or "re:" and a regular expression. Only what stands
// outside all brackets is sure to be in a name that it matches.
std::string outside_brackets(std::string_view target) {
  std::string text;
  int depth = 0;
  for (std::size_t i = 0; i < target.size(); ++i) {
    const char letter = target[i];
    if (letter == '\\') ++i;
    if (letter == '(' || letter == '[') ++depth;
    if (depth <= 0) text += letter;
    if (letter == ')' || letter == ']') --depth;
  }
  return text;
}

bool lies_outside_moe(std::string_view target) {
  constexpr std::array kOtherModules = {"attn", "Attention", "embed", "Embedding", "lm_head"};
  const std::string text = outside_brackets(target);
  const auto has = [&](const char* word) { return text.find(word) != std::string::npos; };
  return !has("|") && std::ranges::any_of(kOtherModules, has);
}

// Those of the entries whose targets might include a module of the MoE block.
std::vector<Config> that_may_apply(std::vector<Config> entries) {
  std::erase_if(entries, [](const Config& entry) {
    const auto targets = entry.option<std::vector<std::string>>("targets", {});
    return !targets.empty() && std::ranges::all_of(targets, lies_outside_moe);
  });
  return entries;
}

// The locations that are left act on attention, or are already multiplied into the weights.
void require_folded_transforms(const Config& transforms) {
  if (!transforms.has("config_groups")) transforms.refuse("config_groups", "an object");
  for (const Config& scheme : transforms.entries("config_groups")) {
    if (!scheme.has("apply")) scheme.refuse("apply", "a list");
    for (const Config& use : that_may_apply(scheme.entries("apply"))) {
      constexpr std::array kHarmless = {"weight_input", "weight_output", "q_attn", "k_cache"};
      if (std::ranges::count(kHarmless, use.option<std::string>("location", {})) == 0) {
        use.refuse("location", "weight_input or weight_output, as activations are not transformed");
      }
    }
  }
}

template <typename T>
void require_value(const Config& config, std::string_view key, T value) {
  if (config.option(key, value) != value) config.refuse(key, fmt::format("{}", value));
}

// Dynamic FP8 is the one rounding of activations that the back ends make or stay within.
void check_activations(const Config& group) {
  if (group.has("output_activations")) group.refuse("output_activations", "null");
  const std::optional<Config> inputs = group.section("input_activations");
  if (!inputs) return;
  if (inputs->find<std::string>("type") != "float") inputs->refuse("type", "float");
  require_value(*inputs, "num_bits", 8);
  require_value(*inputs, "symmetric", true);
  if (!inputs->is_on("dynamic")) inputs->refuse("dynamic", "true");
}

void check_weights(const Config& group, bool is_integer, int usual_bits) {
  group.require_if_present("weights.type", is_integer ? "int" : "float");
  const int bits = group.option("weights.num_bits", usual_bits);
  if (std::ranges::none_of(kFormats, [&](const Format& format) {
        return format.scales == Scales::kInTensor && format.is_integer() == is_integer &&
               format.bits() == bits;
      })) {
    group.refuse("weights.num_bits", "the bits of a format that moefuse has");
  }
  if (bits == 4) require_value(group, "weights.group_size", int{kSmallScaleBlock});
  require_value(group, "weights.symmetric", true);
  if (group.is_on("weights.dynamic")) group.refuse("weights.dynamic", "false");
  if (!group.is_on("weights.actorder")) return;
  const auto order = group.find<std::string>("weights.actorder");
  if (order != "weight" && order != "static") group.refuse("weights.actorder", "weight or null");
}

ScaleBlock read_strategy(const Config& group) {
  const auto strategy = group.find<std::string>("weights.strategy");
  if (strategy == "block") return read_scale_block(group, "weights.block_structure");
  if (strategy == "channel") return {.rows = 1};
  if (strategy == "group") return {1, group.option("weights.group_size", kSmallScaleBlock)};
  if (strategy != "tensor") group.refuse("weights.strategy", "block, group, channel or tensor");
  return {};
}

}  // namespace

Quantisation read_compressed_tensors(const Config& options) {
  const auto format = options.option<std::string>("format", {});
  Quantisation quantisation{.scale_suffix = "_scale"};
  const bool is_integer = format == "pack-quantized" || format == "int-quantized";
  if (is_integer || format == "mxfp4-pack-quantized") {
    quantisation.packs_integers = is_integer;
  } else if (format != "float-quantized") {
    options.refuse("format",
                   "float-quantized, int-quantized, pack-quantized or mxfp4-pack-quantized");
  }

  std::optional<ScaleBlock> block;
  for (const Config& group : that_may_apply(options.entries("config_groups"))) {
    group.require_if_present("format", format);
    check_weights(group, is_integer, format.ends_with("pack-quantized") ? 4 : 8);
    check_activations(group);
    if (quantisation.packs_integers && !group.has("weights.strategy")) continue;
    const ScaleBlock own = read_strategy(group);
    if (block && (own.rows != block->rows || own.columns != block->columns)) {
      group.refuse("weights", "the strategy and block of the groups before it");
    }
    block = quantisation.fp8_block = quantisation.packed_block = own;
  }
  return quantisation;
}

void require_plain_modules(const Config& options, const Description& description) {
  if (const auto transforms = options.section("transform_config")) {
    require_folded_transforms(*transforms);
  }
  options.require_if_present("sparsity_config.format", "dense");
  if (options.section("moe_sparsity_config")) {
    const int kept = description.routing.num_experts - description.identity_experts;
    require_value(options, options.key_at("moe_sparsity_config.num_experts", description.layer),
                  kept);
  }
}

}  // namespace moefuse::checkpoint
