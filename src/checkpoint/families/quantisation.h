// What the config says about quantised weights: the schemes that the block may use, and how packed
// words are laid out. A matrix's own tensors say which scheme it has, if any.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/files/config.h"
#include "core/parts.h"

namespace moefuse::checkpoint {

struct Description;

// Where ModelOpt's older exports keep what the newer ones put in config.json.
inline constexpr const char* kModelOptFile = "hf_quant_config.json";

// How the checkpoint's author meant a matrix's inputs to be quantised. No back end follows it.
struct Recipe {
  // Such as "FP8". Empty if they were meant to stay as they are.
  std::string type = {};
  // The checkpoint holds scales for them.
  bool is_static = false;
  // The values that share a dynamic scale, or 0 for all of a token's.
  int group = 0;
  bool has_powers_of_two = false;

  bool operator==(const Recipe&) const = default;
};

struct Scheme {
  // The name of a row of `kFormats`.
  std::string_view format;
  // The weights that share a scale, if the config says. A side of 0 is the whole axis.
  std::optional<ScaleBlock> block = {};
  bool needs_zero_points = false;
  Recipe recipe = {};
};

// Of the tensors named qweight and qzeros.
enum class Packing : std::uint8_t {
  kNone,
  kAwq,
  // Zero points are stored less one.
  kGptq,
  kGptqV2,
};

struct Quantisation {
  std::vector<Scheme> schemes = {};
  Packing packing = Packing::kNone;
  // What this writer calls a module's tensors, for the error about one that is missing.
  std::string_view codes_word = "weight";
  std::string_view scale_word = "weight_scale";
  std::string_view global_scale_word = "weight_scale_2";
};

// Refuses by name the methods and options that are not implemented.
Quantisation read_quantisation(const Config& config, const Description& description);

// Each writer's `quantization_config`, as far as it may concern the MoE block of `layer`.
Quantisation read_compressed_tensors(const Config& options, int layer);
Quantisation read_awq(const Config& options);
Quantisation read_gptq(const Config& options, int layer);
Quantisation read_auto_round(const Config& options, int layer);
void add_modelopt(const Config& options, std::string_view key, int layer, Quantisation& known);

// Refuses what compressed-tensors does beside quantising: transforms of activations, and sparsity.
void require_plain_modules(const Config& options, const Description& description);

// The block of FP8 weights that `key` gives as [rows, columns].
ScaleBlock read_scale_block(const Config& config, std::string_view key);
// The part of a row that `key` gives a scale to. -1 is all of it.
std::optional<ScaleBlock> read_group(const Config& config, std::string_view key);

// A target is a module's name, its class, or a regular expression. This is false only if it is sure
// to match nothing in the MoE block of `layer`.
bool may_match_block(std::string_view target, int layer);

}  // namespace moefuse::checkpoint
