// Memory for the layer kernel's counters, which it finds zero and leaves so. Other scratch memory
// arrives dirty, and clearing it would cost a launch.
#pragma once

#include <cstddef>
#include <memory>

namespace moefuse::cuda {

// What the largest call needs.
inline constexpr std::size_t kMaxCounterBytes = 128 << 10;

struct Counters {
  // Dropping it makes no CUDA call, and is for when no kernel uses it any more.
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
};

// At least `bytes`, all zero. Allowed while a stream is capturing.
Counters take_counters(int device, std::size_t bytes);

}  // namespace moefuse::cuda
