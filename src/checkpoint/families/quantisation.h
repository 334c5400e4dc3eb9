// What config.json says about quantised weights. Each tensor's own name and dtype then say whether
// it is one of them, since routers and shared experts are often left out.
#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/files/config.h"
#include "core/layout.h"

namespace moefuse::checkpoint {

struct Description;

struct Quantisation {
  // The FP8 weights that share a scale. A side of 0 is the whole axis.
  ScaleBlock fp8_block = {kScaleBlock, kScaleBlock};
  // Added to a matrix's name to give its scales'.
  std::string_view scale_suffix = "_scale_inv";
  // What packed matrices hold, if there are any.
  std::optional<DType> four_bit = {};
};

// Refuses by name the methods and options that are not implemented.
Quantisation read_quantisation(const Config& config, const Description& description);

// The block of FP8 weights that `key` gives as [rows, columns].
ScaleBlock read_scale_block(const Config& config, std::string_view key);

}  // namespace moefuse::checkpoint
