// The config that NVIDIA's ModelOpt writes, in config.json or in a file of its own.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "checkpoint/families/quantisation.h"

namespace moefuse::checkpoint {
namespace {

using Algorithm = std::pair<std::string_view, Scheme>;

std::vector<Algorithm> algorithms() {
  const Recipe static_fp8{.type = "FP8", .is_static = true};
  const Recipe mxfp8{.type = "FP8", .group = kSmallScaleBlock, .has_powers_of_two = true};
  const Recipe nvfp4{.type = "FP4", .is_static = true};
  const auto scheme = [](std::string_view format, ScaleBlock block, const Recipe& recipe = {}) {
    return Scheme{.format = format, .block = block, .recipe = recipe};
  };
  return {{"NVFP4", scheme("nvfp4", {1, kFp8ScaleColumns}, nvfp4)},
          {"W4A16_NVFP4", scheme("nvfp4", {1, kFp8ScaleColumns})},
          {"FP8", scheme("fp8", {}, static_fp8)},
          {"FP8_PER_CHANNEL_PER_TOKEN", scheme("fp8", {.rows = 1}, {.type = "FP8"})},
          {"FP8_PB_WO", scheme("fp8", {kScaleBlock, kScaleBlock})},
          {"MXFP8", scheme("fp8", {1, kSmallScaleBlock}, mxfp8)},
          {"W8A16", scheme("int8", {.rows = 1})}};
}

void add_algorithm(const Config& options, std::string_view key, Quantisation& known) {
  // Only the cache of keys and values is quantised.
  if (!options.has(key)) return;
  static const std::vector<Algorithm> table = algorithms();
  const auto row = std::ranges::find_if(
      table, [&](const Algorithm& algorithm) { return options.says(key, algorithm.first); });
  if (row == table.end()) {
    std::vector<std::string_view> names;
    for (const Algorithm& algorithm : table) names.push_back(algorithm.first);
    options.refuse(key, fmt::format("{} or MIXED_PRECISION, which need no pre_quant_scale",
                                    fmt::join(names, ", ")));
  }
  const Scheme& scheme = row->second;
  if (scheme.format == "nvfp4") options.require_value("group_size", kFp8ScaleColumns);
  if (options.is_on("pre_quant_scale")) {
    options.refuse("pre_quant_scale", "false, as inputs are not scaled by column");
  }
  known.schemes.push_back(scheme);
}

}  // namespace

void add_modelopt(const Config& options, std::string_view key, int layer, Quantisation& known) {
  if (!options.says(key, "MIXED_PRECISION")) {
    add_algorithm(options, key, known);
    return;
  }
  const auto applies = [&](std::string_view module) { return may_match_block(module, layer); };
  for (const Config& module : options.entries("quantized_layers", applies)) {
    add_algorithm(module, "quant_algo", known);
  }
}

}  // namespace moefuse::checkpoint
