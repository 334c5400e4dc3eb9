// What the shapes and strides of an `ExpertsSpec` say about how its weights are stored.
#pragma once

#include <cstdint>
#include <optional>

#include "moefuse/spec.h"

namespace moefuse {

// Whether it is the last axis but one whose elements are adjacent, and not the last.
bool is_transposed(const Tensor& tensor);

// How many values in a row of 4-bit weights share a scale, and the narrowest block of any format.
inline constexpr int kSmallScaleBlock = 32;
// What is left of the usual block where a column shard cuts it.
inline constexpr int kHalfScaleBlock = kScaleBlock / 2;

// The weights that share one scale.
struct ScaleBlock {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

// Nothing without scales, or if their shape fits no block. Where two sizes of block would give the
// same shape, both cover the whole axis, so the shape never leaves a doubt.
std::optional<ScaleBlock> gate_up_block(const ExpertsSpec& spec);
std::optional<ScaleBlock> down_block(const ExpertsSpec& spec);

// Whether a GPU gives these experts 8-bit activations. Their products span 128 columns, so that
// takes FP8 weights with no narrower scales: blocks of 128 x 128 or more, or else whole rows.
bool takes_fp8_activations(const ExpertsSpec& spec);

// The matrices that lie one after the other in an expert's `gate_up`, each with its own blocks.
inline int gate_up_parts(const ExpertsSpec& spec) {
  return spec.activation.has_gate() && !spec.interleaved && !spec.up ? 2 : 1;
}

}  // namespace moefuse
