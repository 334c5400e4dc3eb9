// A call's scratch memory: the caller's, or else the host framework's, or else a buffer of ours
// that all the layers on a stream share. The counters are always ours, for each stream or capture.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>

#include "moefuse/tensor.h"

namespace moefuse::cuda {

// A framework's allocator, whose memory is valid in the order of the call's stream.
struct HostAllocator {
  // Null leaves this call to our own buffer.
  void* (*allocate)(int device, std::size_t bytes);
  void (*release)(void* memory);
};

// For the whole process, and for good.
void set_host_allocator(const HostAllocator* allocator);

// Frees our buffers. One that a graph uses is freed by the first call of this after the graph's
// end.
void release_scratch();

// Each layer holds one. Dropping the last releases our buffers.
std::shared_ptr<void> share_scratch();

struct ScratchSize {
  std::size_t counter_bytes;
  std::size_t bytes;
};

inline constexpr std::size_t kScratchAlignment = 256;

// Memory for the layer kernel's counters, which it finds zero and leaves so. Other scratch memory
// arrives dirty, and clearing it would cost a launch.
// What the largest call needs.
inline constexpr std::size_t kMaxCounterBytes = 128 << 10;

struct Counters {
  // Dropping it makes no CUDA call, and is for when no kernel uses it any more.
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
};

// At least `bytes`, all zero. Allowed while a stream is capturing.
Counters take_counters(int device, std::size_t bytes);

// Holds the memory while one call's kernels are queued, and keeps another thread's kernels from
// coming between them.
class ScratchLease {
 public:
  // Throws `ArgumentError` if `given` is there and does not do.
  ScratchLease(int device, Stream stream, ScratchSize size, std::span<std::byte> given = {});

  void* counters() const { return counters_; }
  void* data() const { return data_; }

 private:
  std::unique_ptr<void, void (*)(void*)> from_host_ = {nullptr, nullptr};
  std::unique_lock<std::mutex> lock_;
  void* counters_ = nullptr;
  void* data_ = nullptr;
};

}  // namespace moefuse::cuda
