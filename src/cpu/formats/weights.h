#pragma once

#include "core/parts.h"

namespace moefuse::cpu {

// Borrowed weights, one row for each output. Strides are in elements.
struct Weights {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  // A multiple of 16, so that rows are whole vectors.
  std::int64_t columns = 0;
  std::int64_t stride = 0;
  // Of quantised weights: one for each block.
  const void* scales = nullptr;
  std::int64_t scale_stride = 0;
  DType scale_dtype = DType::kF32;
  ScaleBlock block = {kScaleBlock, kScaleBlock};
  // Rows are adjacent, and `stride` leads from one column to the next. Products then take a
  // multiple of 16 rows.
  bool transposed = false;
  // One for each scale, or null.
  const std::uint8_t* zero_points = nullptr;
};

}  // namespace moefuse::cpu
