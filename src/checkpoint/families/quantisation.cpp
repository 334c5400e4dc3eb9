#include "checkpoint/families/quantisation.h"

#include <string>
#include <vector>

namespace moefuse::checkpoint {
namespace {

Quantisation read_fp8(const Config& model, const Config& options) {
  options.require_if_present("fmt", "e4m3");
  options.require_if_present("activation_scheme", "dynamic");
  const auto scale_format = options.option<std::string>("scale_fmt", "float", "float");
  if (scale_format != "float" && scale_format != "ue8m0") {
    options.refuse("scale_fmt", "float or ue8m0");
  }
  Quantisation quantisation{.fp8_block = read_scale_block(options, "weight_block_size")};
  // DeepSeek-V4 calls its method fp8, though its routed experts are MXFP4.
  for (const Config* const config : {&model, &options}) {
    const auto dtype = config->option<std::string>("expert_dtype", "fp8", "fp8");
    if (dtype != "fp4" && dtype != "fp8") config->refuse("expert_dtype", "fp8 or fp4");
    if (dtype == "fp4") quantisation.packs_integers = false;
  }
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

Quantisation read_quantisation(const Config& config, const Description& description) {
  std::optional<Config> options = config.section("quantization_config");
  // The older name, which vLLM and compressed-tensors still read.
  if (!options) options = config.section("compression_config");
  if (!options) return {};

  require_plain_modules(*options, description);
  const auto method = options->find<std::string>("quant_method");
  if (method == "fp8" || method == "mxfp8") return read_fp8(config, *options);
  if (method == "mxfp4") return {.scale_suffix = "_scales", .packs_integers = false};
  if (method == "compressed-tensors") return read_compressed_tensors(*options);
  options->refuse("quant_method", "fp8, mxfp8, mxfp4 or compressed-tensors");
}

}  // namespace moefuse::checkpoint
