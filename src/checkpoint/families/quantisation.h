// What config.json says about quantised weights. Each tensor's own name and dtype then say whether
// it is one of them, since routers and shared experts are often left out.
#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/files/config.h"
#include "core/parts.h"

namespace moefuse::checkpoint {

struct Description;

struct Quantisation {
  // The weights that share a scale, in FP8 and in other formats. A side of 0 is the whole axis.
  ScaleBlock fp8_block = {kScaleBlock, kScaleBlock};
  ScaleBlock packed_block = {1, kSmallScaleBlock};
  // Added to a matrix's name to give its scales'.
  std::string_view scale_suffix = "_scale_inv";
  // Whether integer tensors hold integer codes or floating-point ones, if they hold any.
  std::optional<bool> packs_integers = {};

  bool allows(const Format& format) const {
    return !format.is_quantised() || format.code == DType::kF8E4M3 ||
           packs_integers == format.is_integer();
  }
};

// Refuses by name the methods and options that are not implemented.
Quantisation read_quantisation(const Config& config, const Description& description);

// The block of FP8 weights that `key` gives as [rows, columns].
ScaleBlock read_scale_block(const Config& config, std::string_view key);

Quantisation read_compressed_tensors(const Config& options);

// Refuses what it does to a model beside quantising: transforms of activations, and sparsity.
void require_plain_modules(const Config& options, const Description& description);

}  // namespace moefuse::checkpoint
