// Turns stored tensors into the one `Tensor` that a spec wants.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/safetensors.h"

namespace moefuse::checkpoint {

// A tensor whose elements are those of `parts`, one part after another.
struct Stack {
  DType dtype = DType::kF32;
  Dims shape = {};
  // Of `dtype`. For F32, they may also be F16, BF16 or E8M0, which are widened.
  std::vector<StoredTensor> parts = {};

  // Without a device, the shape alone. On the CPU, a single part is mapped and not copied.
  Tensor load(std::optional<Device> device) const;
};

}  // namespace moefuse::checkpoint
