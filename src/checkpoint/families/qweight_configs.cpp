// The configs of the writers that name their codes qweight: AWQ, GPTQ and auto-round.
#include <fmt/core.h>

#include "checkpoint/families/quantisation.h"

namespace moefuse::checkpoint {
namespace {

// The whole model's settings, or those that it gives some modules.
struct Settings {
  const Config& model;
  const Config& own;

  const Config& with(std::string_view key) const { return own.has(key) ? own : model; }
  template <typename T>
  T option(std::string_view key, const T& usual) const {
    return with(key).option(key, usual, usual);
  }
};

Recipe read_recipe(const Settings& settings) {
  const int bits = settings.option("act_bits", 16);
  if (bits >= 16) return {};
  const bool is_integer = settings.option<std::string>("act_data_type", "int").starts_with("int");
  return {.type = fmt::format("{}{}", is_integer ? "INT" : "FP", bits),
          .is_static = !settings.option("act_dynamic", true)};
}

void add_scheme(const Settings& settings, Quantisation& known) {
  const int bits = settings.option("bits", 4);
  if (bits >= 16) return;
  const bool takes_bytes = known.packing != Packing::kAwq;
  if (bits != 4 && !(bits == 8 && takes_bytes)) {
    settings.with("bits").refuse("bits", takes_bytes ? "4 or 8" : "4");
  }
  if (bits == 8 && !settings.option("sym", true)) {
    settings.with("sym").refuse("sym", "true with 8 bits, which have no zero points here");
  }
  settings.with("data_type").require_if_present("data_type", "int");
  const std::optional<ScaleBlock> group = read_group(settings.with("group_size"), "group_size");
  // Static groups, and groups of a whole row, leave the columns in order.
  if (settings.option("desc_act", false) && !settings.option("static_groups", false) &&
      !(group && group->columns == 0)) {
    settings.with("desc_act").refuse("desc_act", "false, as inputs are not reordered");
  }
  known.schemes.push_back(
      {.format = bits == 4 ? "int4" : "int8", .block = group, .recipe = read_recipe(settings)});
}

// `key` maps targets to their own settings.
Quantisation read_schemes(const Config& options, Packing packing, std::string_view key, int layer) {
  for (const char* rotation : {"rotation", "rotation_config", "spinquant_config"}) {
    if (options.section(rotation) && options.is_on(rotation)) {
      options.refuse(rotation, "none, as activations are not rotated");
    }
  }
  if (options.section("adapter")) options.refuse("adapter", "none, as adapters are not applied");
  Quantisation known{.packing = packing, .codes_word = "qweight", .scale_word = "scales"};
  add_scheme({options, options}, known);
  const auto applies = [&](std::string_view target) {
    return !target.starts_with("-:") && may_match_block(target, layer);
  };
  for (const Config& own : options.entries(key, applies)) add_scheme({options, own}, known);
  return known;
}

}  // namespace

Quantisation read_awq(const Config& options) {
  for (const char* key : {"version", "format"}) {
    if (options.has(key) && !options.says(key, "gemm")) options.refuse(key, "gemm");
  }
  if (options.says("backend", "llm-awq")) options.refuse("backend", "AutoAWQ's layout");
  return read_schemes(options, Packing::kAwq, {}, 0);
}

Quantisation read_gptq(const Config& options, int layer) {
  const std::string_view key = options.key_among({"checkpoint_format", "format"});
  const bool is_second = options.says(key, "gptq_v2");
  if (options.has(key) && !is_second && !options.says(key, "gptq")) {
    options.refuse(key, "gptq or gptq_v2");
  }
  options.require_value("is_marlin_format", false);
  options.require_if_present("pack_dtype", "int32");
  return read_schemes(options, is_second ? Packing::kGptqV2 : Packing::kGptq, "dynamic", layer);
}

Quantisation read_auto_round(const Config& options, int layer) {
  constexpr std::string_view kKey = "packing_format";
  for (const auto& [name, packing] : {std::pair("auto_round:auto_gptq", Packing::kGptq),
                                      {"auto_round:auto_awq", Packing::kAwq},
                                      {"auto_round:gptqmodel", Packing::kGptqV2},
                                      {"auto_round", Packing::kGptqV2}}) {
    if (options.says(kKey, name)) return read_schemes(options, packing, "extra_config", layer);
  }
  options.refuse(kKey, "auto_round, alone or with :auto_gptq, :auto_awq or :gptqmodel");
}

}  // namespace moefuse::checkpoint
