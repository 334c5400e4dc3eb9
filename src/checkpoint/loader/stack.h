// Turns stored tensors into the one `Tensor` that a spec wants.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/files/safetensors.h"

namespace moefuse::checkpoint {

// A tensor whose elements are those of `parts`, one part after another.
struct Stack {
  DType dtype = DType::kF32;
  Dims shape = {};
  // Of `dtype`. For F32, they may also be F16, BF16 or E8M0, which are widened.
  std::vector<StoredTensor> parts = {};

  // A copy, or without a device the shape alone.
  Tensor load(std::optional<Device> device) const;
  // The file's own pages, which change when it is overwritten. There is one part, and it is
  // aligned.
  Tensor map() const;
};

}  // namespace moefuse::checkpoint
