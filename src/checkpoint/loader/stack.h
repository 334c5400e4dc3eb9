// Turns stored tensors into the one `Tensor` that a spec wants.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/files/safetensors.h"

namespace moefuse::checkpoint {

inline constexpr std::array kStoredScaleTypes = {DType::kF32, DType::kF16, DType::kBF16,
                                                 DType::kF8E8M0};

// Writes as F32 the values at `from`, which have the dtype and the size of `stored`.
void widen(const StoredTensor& stored, const std::uint8_t* from, std::uint8_t* to);
// From the host to any device. As bytes, because a file's tensors need not be aligned.
void copy_bytes(void* source, std::int64_t bytes, const Tensor& destination, std::int64_t offset);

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
