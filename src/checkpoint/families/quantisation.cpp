#include "checkpoint/families/quantisation.h"

#include <string>
#include <vector>

#include "checkpoint/families/description.h"
#include "checkpoint/files/file.h"

namespace moefuse::checkpoint {
namespace {

Recipe read_fp8_recipe(const Config& options) {
  const auto scheme = options.option<std::string>("activation_scheme", "dynamic", "dynamic");
  if (scheme != "dynamic" && scheme != "static") {
    options.refuse("activation_scheme", "dynamic or static");
  }
  const auto scale_format = options.option<std::string>("scale_fmt", "float", "float");
  if (scale_format != "float" && scale_format != "ue8m0") {
    options.refuse("scale_fmt", "float or ue8m0");
  }
  return {.type = "FP8",
          .is_static = scheme == "static",
          .has_powers_of_two =
              scale_format == "ue8m0" || options.find<std::string>("quant_method") == "mxfp8"};
}

Quantisation read_fp8(const Config& model, const Config& options, int layer) {
  const auto code = options.option<std::string>("fmt", "e4m3", "e4m3");
  if (code != "e4m3" && code != "float8_e4m3fn") options.refuse("fmt", "e4m3 or float8_e4m3fn");
  Scheme scheme{.format = "fp8", .recipe = read_fp8_recipe(options)};
  Quantisation quantisation;
  if (options.has("weight_block_size")) {
    scheme.block = read_scale_block(options, "weight_block_size");
    scheme.recipe.group = static_cast<int>(scheme.block->columns);
    quantisation.scale_word = "weight_scale_inv";
  }
  quantisation.schemes = {scheme};
  // DeepSeek-V4 calls its method fp8, though its routed experts are MXFP4, or NVFP4 in NVIDIA's
  // copy.
  for (const Config* const config : {&model, &options}) {
    const auto dtype = config->option<std::string>("expert_dtype", "fp8", "fp8");
    if (dtype != "fp4" && dtype != "fp8") config->refuse("expert_dtype", "fp8 or fp4");
    if (dtype == "fp4") {
      quantisation.schemes.push_back({.format = "mxfp4", .recipe = scheme.recipe});
    }
    if (config->has("moe_quant_algo")) add_modelopt(*config, "moe_quant_algo", layer, quantisation);
  }
  return quantisation;
}

Quantisation read_method(const Config& model, const Config& options, int layer) {
  const auto method = options.option<std::string>("quant_method", {});
  if (method == "fp8" || method == "mxfp8") return read_fp8(model, options, layer);
  if (method == "mxfp4") {
    return {.schemes = {{.format = "mxfp4"}}, .codes_word = "blocks", .scale_word = "scales"};
  }
  if (method == "compressed-tensors") return read_compressed_tensors(options, layer);
  if (method == "awq") return read_awq(options);
  if (method == "gptq") return read_gptq(options, layer);
  if (method == "auto-round") return read_auto_round(options, layer);
  if (!method.starts_with("modelopt") && !(method.empty() && options.has("quant_algo"))) {
    options.refuse("quant_method",
                   "fp8, mxfp8, mxfp4, modelopt, awq, gptq, auto-round or compressed-tensors");
  }
  Quantisation quantisation;
  add_modelopt(options.section("quantization").value_or(options), "quant_algo", layer,
               quantisation);
  return quantisation;
}

}  // namespace

ScaleBlock read_scale_block(const Config& config, std::string_view key) {
  const auto sides = config.option<std::vector<int>>(key, {});
  for (const ScaleBlock& block : {ScaleBlock{kScaleBlock, kScaleBlock},
                                  {kSmallScaleBlock, kSmallScaleBlock},
                                  {1, kSmallScaleBlock}}) {
    if (sides.size() == 2 && sides[0] == block.rows && sides[1] == block.columns) return block;
  }
  config.refuse(key, "[128, 128], [32, 32] or [1, 32]");
}

std::optional<ScaleBlock> read_group(const Config& config, std::string_view key) {
  const std::optional<float> size = config.find<float>(key);
  if (!size) return std::nullopt;
  for (const int known : {kSmallScaleBlock, kScaleBlock / 2, kScaleBlock, -1}) {
    if (*size == static_cast<float>(known)) return ScaleBlock{1, std::max(known, 0)};
  }
  config.refuse(key, "32, 64, 128 or -1");
}

Quantisation read_quantisation(const Config& config, const Description& description) {
  std::optional<Config> options = config.section("quantization_config");
  // The older name, which vLLM and compressed-tensors still read.
  if (!options) options = config.section("compression_config");
  Quantisation quantisation;
  if (options) {
    require_plain_modules(*options, description);
    quantisation = read_method(config, *options, description.layer);
  }
  if (const auto path = config.path().parent_path() / kModelOptFile; is_present(path)) {
    const Config file(path);
    add_modelopt(file.section("quantization").value_or(file), "quant_algo", description.layer,
                 quantisation);
  }
  return quantisation;
}

}  // namespace moefuse::checkpoint
