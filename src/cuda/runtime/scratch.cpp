#include "cuda/runtime/scratch.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "core/fail.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/memo.h"

namespace moefuse::cuda {
namespace {

constexpr std::size_t kSmallestBuffer = std::size_t{8} << 20;
// CU_STREAM_PER_THREAD, which names a different stream in each thread.
constexpr std::uintptr_t kPerThreadStream = 2;

std::atomic<const HostAllocator*> host_allocator = nullptr;

// Buffers that were dropped where they could not be freed: in a capture, or by a graph's end.
class Dropped {
 public:
  // Dropping the result makes no CUDA call.
  std::shared_ptr<void> defer(std::shared_ptr<void> buffer) {
    void* const data = buffer.get();
    return {data, [this, buffer = std::move(buffer)](void*) mutable {
              const std::scoped_lock lock(mutex_);
              buffers_.push_back(std::move(buffer));
            }};
  }

  void free() {
    std::vector<std::shared_ptr<void>> freed_after_unlocking;
    const std::scoped_lock lock(mutex_);
    freed_after_unlocking.swap(buffers_);
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<void>> buffers_;
};

// Never destroyed, like the streams' memory below: graphs may outlive static destructors.
Dropped& dropped() {
  static auto& all = *new Dropped;
  return all;
}

struct StreamScratch {
  // A graph has counters of its own, so that it can run beside the stream and its other graphs.
  void* counters_for(int device, std::size_t needed, const std::optional<Capture>& capture) {
    if (!capture) {
      if (!counters.memory) counters = take_counters(device, kMaxCounterBytes);
      return counters.memory.get();
    }
    if (capture->id != captured.id || needed > captured.bytes) {
      const Counters taken = take_counters(device, needed);
      keep_with_graph(device, *capture, taken.memory);
      captured = {capture->id, taken.memory.get(), taken.bytes};
    }
    return captured.data;
  }

  void* buffer_for(int device, std::size_t needed, const std::optional<Capture>& capture) {
    if (needed > bytes) {
      // Doubling bounds what graphs keep. A buffer that is freed only needs to stop creeping up.
      const std::size_t wanted =
          std::max({kSmallestBuffer, needed + needed / 8, keeper ? 2 * bytes : 0});
      drop_buffer();
      if (!capture) dropped().free();
      buffer = dropped().defer(allocate(device, wanted));
      bytes = wanted;
    }
    if (capture && capture->id != keeper) {
      keep_with_graph(device, *capture, buffer);
      keeper = capture->id;
    }
    return buffer.get();
  }

  void drop_buffer() {
    buffer.reset();
    bytes = 0;
    keeper.reset();
  }

  std::mutex mutex;
  Counters counters;
  // Those of the latest capture, whose graph owns them.
  struct {
    std::uint64_t id = 0;
    void* data = nullptr;
    std::size_t bytes = 0;
  } captured;
  std::shared_ptr<void> buffer;
  std::size_t bytes = 0;
  // The latest capture whose graph keeps `buffer`.
  std::optional<std::uint64_t> keeper;
};

using StreamKey = std::tuple<std::uintptr_t, int, std::thread::id>;

Memo<StreamKey, std::unique_ptr<StreamScratch>>& streams() {
  static auto& all = *new Memo<StreamKey, std::unique_ptr<StreamScratch>>;
  return all;
}

StreamScratch& scratch_of(int device, Stream stream) {
  const auto handle = std::bit_cast<std::uintptr_t>(stream.handle);
  const auto thread = handle == kPerThreadStream ? std::this_thread::get_id() : std::thread::id();
  return *streams().get({handle, device, thread}, [] { return std::make_unique<StreamScratch>(); });
}

void check_given(std::span<std::byte> given, std::size_t needed) {
  if (given.size() < needed) {
    fail("scratch: expected at least {} bytes, got {}", needed, given.size());
  }
  if (std::bit_cast<std::uintptr_t>(given.data()) % kScratchAlignment != 0) {
    fail("scratch: expected an address that is a multiple of {}, got {}", kScratchAlignment,
         static_cast<void*>(given.data()));
  }
}

}  // namespace

void set_host_allocator(const HostAllocator* allocator) { host_allocator = allocator; }

void release_scratch() {
  streams().for_each([](const std::unique_ptr<StreamScratch>& scratch) {
    const std::scoped_lock lock(scratch->mutex);
    scratch->drop_buffer();
  });
  dropped().free();
}

std::shared_ptr<void> share_scratch() {
  static std::atomic<int> layers = 0;
  ++layers;
  return {nullptr, [](void*) {
            if (--layers == 0) release_scratch();
          }};
}

ScratchLease::ScratchLease(int device, Stream stream, ScratchSize size, std::span<std::byte> given)
    : data_(given.data()) {
  const HostAllocator* const host = host_allocator;
  if (data_ != nullptr) {
    check_given(given, size.bytes);
  } else if (host != nullptr) {
    from_host_ = {host->allocate(device, size.bytes), host->release};
    data_ = from_host_.get();
  }
  StreamScratch& scratch = scratch_of(device, stream);
  lock_ = std::unique_lock(scratch.mutex);
  const std::optional<Capture> capture = capture_of(device, stream);
  counters_ = scratch.counters_for(device, size.counter_bytes, capture);
  if (data_ == nullptr) data_ = scratch.buffer_for(device, size.bytes, capture);
}

}  // namespace moefuse::cuda
