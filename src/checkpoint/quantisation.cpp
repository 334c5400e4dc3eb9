#include "checkpoint/quantisation.h"

#include <string>
#include <vector>

namespace moefuse::checkpoint {
namespace {

std::string key(std::string_view name) { return "quantization_config." + std::string(name); }

std::string weights_key(std::string_view name) {
  return key("config_groups.group_0.weights.") + std::string(name);
}

ScaleBlock read_block(const Config& config, const std::string& block_key) {
  const auto sides = config.option<std::vector<int>>(block_key, {});
  for (const ScaleBlock& block : {ScaleBlock{kScaleBlock, kScaleBlock},
                                  {kSmallScaleBlock, kSmallScaleBlock},
                                  {1, kSmallScaleBlock}}) {
    if (sides.size() == 2 && sides[0] == block.rows && sides[1] == block.columns) return block;
  }
  config.refuse(block_key, "[128, 128], [32, 32] or [1, 32]");
}

Quantisation read_fp8(const Config& config) {
  config.require_if_present(key("fmt"), "e4m3");
  config.require_if_present(key("activation_scheme"), "dynamic");
  Quantisation quantisation{.fp8_block = read_block(config, key("weight_block_size"))};
  // DeepSeek-V4 calls its method fp8, though its routed experts are MXFP4.
  for (const std::string& dtype_key : {std::string("expert_dtype"), key("expert_dtype")}) {
    const auto dtype = config.option<std::string>(dtype_key, "fp8", "fp8");
    if (dtype != "fp4" && dtype != "fp8") config.refuse(dtype_key, "fp8 or fp4");
    if (dtype == "fp4") quantisation.four_bit = DType::kF4E2M1x2;
  }
  return quantisation;
}

ScaleBlock read_strategy(const Config& config) {
  const auto strategy = config.find<std::string>(weights_key("strategy"));
  if (strategy == "block") return read_block(config, weights_key("block_structure"));
  if (strategy == "channel") return {.rows = 1};
  if (strategy != "tensor") config.refuse(weights_key("strategy"), "block, channel or tensor");
  return {};
}

// Zero points, reordered groups and static activation scales each add a tensor, which is refused.
Quantisation read_compressed_tensors(const Config& config) {
  const auto format = config.find<std::string>(key("format"));
  if (format == "float-quantized") {
    return {.fp8_block = read_strategy(config), .scale_suffix = "_scale"};
  }
  if (format != "pack-quantized" && format != "mxfp4-pack-quantized") {
    config.refuse(key("format"), "float-quantized, pack-quantized or mxfp4-pack-quantized");
  }
  for (const auto& [name, value] : {std::pair{"num_bits", 4}, {"group_size", kSmallScaleBlock}}) {
    if (config.option(weights_key(name), value) != value) {
      config.refuse(weights_key(name), std::to_string(value));
    }
  }
  if (!config.option(weights_key("symmetric"), true)) {
    config.refuse(weights_key("symmetric"), "true");
  }
  return {.scale_suffix = "_scale",
          .four_bit = format == "pack-quantized" ? DType::kI4x2 : DType::kF4E2M1x2};
}

}  // namespace

Quantisation read_quantisation(const Config& config) {
  if (!config.has("quantization_config")) return {};
  const auto method = config.find<std::string>(key("quant_method"));
  if (method == "fp8" || method == "mxfp8") return read_fp8(config);
  if (method == "mxfp4") return {.scale_suffix = "_scales", .four_bit = DType::kF4E2M1x2};
  if (method == "compressed-tensors") return read_compressed_tensors(config);
  config.refuse(key("quant_method"), "fp8, mxfp8, mxfp4 or compressed-tensors");
}

}  // namespace moefuse::checkpoint
