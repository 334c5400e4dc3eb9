// Scratch memory: one buffer for each stream, which all the layers that run on it share.
#pragma once

#include <cstddef>
#include <mutex>

#include "moefuse/tensor.h"

namespace moefuse::cuda {

// A buffer starts with this many zero bytes, and whoever uses them must leave them so.
inline constexpr std::size_t kZeroedScratchBytes = 128 << 10;

// Holds a stream's buffer while one call's kernels are queued, so that another thread's kernels
// cannot come between them.
class ScratchLease {
 public:
  ScratchLease(int device, Stream stream, std::size_t bytes);

  void* data() const { return data_; }

 private:
  std::unique_lock<std::mutex> lock_;
  void* data_;
};

}  // namespace moefuse::cuda
