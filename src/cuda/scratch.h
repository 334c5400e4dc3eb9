// Scratch memory: one buffer for each stream, which all the layers that run on it share.
#pragma once

#include <cstddef>
#include <mutex>

#include "moefuse/tensor.h"

namespace moefuse::cuda {

// A buffer starts with this many zero bytes, and whoever uses them must leave them so.
inline constexpr std::size_t kZeroedScratchBytes = 128 << 10;

struct StreamScratch;

// Holds a stream's buffer while one call's kernels are queued, so that another thread's kernels
// cannot come between them.
class ScratchLease {
 public:
  ScratchLease(int device, Stream stream);

  // The buffer, with room for `bytes`. If it has to grow, it moves and loses its contents.
  void* reserve(std::size_t bytes);
  // Where it is now, which is null before its first use.
  void* data() const;

 private:
  StreamScratch& scratch_;
  std::scoped_lock<std::mutex> lock_;
  int device_;
  bool is_capturing_;
};

}  // namespace moefuse::cuda
