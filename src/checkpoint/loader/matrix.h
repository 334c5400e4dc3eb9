// Finds a matrix and its scales, in whichever form it was published. For the name N, these are:
//
//   N                          floats
//   N, with N_scale_inv        FP8; DeepSeek-V4 puts "scale" in place of N's last word
//   N as bytes, with the same  DeepSeek-V4's MXFP4
//   N_blocks, with N_scales    gpt-oss's MXFP4
//   N, with N_scale            FP8 in compressed-tensors
//   N_packed, with N_scale     INT4 or MXFP4 in compressed-tensors
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/families/quantisation.h"
#include "checkpoint/files/store.h"

namespace moefuse::checkpoint {

// One matrix, or a stack of them along the first axis.
struct Matrix {
  StoredTensor values;
  DType dtype = DType::kF32;
  std::optional<StoredTensor> scales = {};
  // The weights that share a scale.
  ScaleBlock block = {};
  bool transposed = false;

  Matrix slice(std::int64_t begin, std::int64_t end) const;
};

// `shape` is [..., out, in], in values. With `transposed`, floats are stored as [..., in, out].
Matrix take_matrix(Store& store, const Quantisation& quantisation, const std::string& name,
                   Shape shape, bool transposed);

// Throws unless the tensor has the shape, which `source` gave.
void require_shape(const StoredTensor& tensor, const Shape& shape,
                   std::string_view source = "config.json");

// Whether the CPU could use the values where they lie in their file.
bool can_be_mapped(const std::vector<Matrix>& parts);

// Joins `parts`, in order, into [E, out, in]. Without a device, it gives shapes alone. With
// `mapped`, the values stay in their file. Scales are always copied.
Projection load_projection(const std::vector<Matrix>& parts, const Dims& shape,
                           std::optional<Device> device, bool mapped);

}  // namespace moefuse::checkpoint
