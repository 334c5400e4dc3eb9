#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

#include "cuda/runtime/device.h"
#include "cuda/runtime/memo.h"
#include "cuda/runtime/scratch.h"

namespace moefuse::cuda {
namespace {

constexpr std::size_t kSmallestBlock = 4 << 10;
// The driver's own granularity.
constexpr std::size_t kSlabBytes = 2 << 20;

// An engine captures thousands of graphs, so their blocks are cut from slabs and used again.
class Pool {
 public:
  explicit Pool(int device) : device_(device) {}

  void* take(std::size_t bytes) {
    void* const block = take_idle(bytes);
    return block != nullptr ? block : cut(bytes);
  }

  void give_back(void* block, std::size_t bytes) {
    const std::scoped_lock lock(idle_mutex_);
    idle_.emplace(bytes, block);
  }

 private:
  void* take_idle(std::size_t bytes) {
    const std::scoped_lock lock(idle_mutex_);
    const auto idle = idle_.extract(bytes);
    return idle ? idle.mapped() : nullptr;
  }

  void* cut(std::size_t bytes) {
    const std::scoped_lock lock(slab_mutex_);
    if (bytes > left_) {
      const std::shared_ptr<void> slab = allocate(device_, kSlabBytes);
      // On a stream of its own, so that it happens now even if the caller's is capturing.
      const std::shared_ptr<void> zeroing = create_stream(device_);
      fill_bytes(device_, slab.get(), 0, kSlabBytes, {zeroing.get()});
      synchronize(device_, {zeroing.get()});
      slabs_.push_back(slab);
      left_ = kSlabBytes;
    }
    left_ -= bytes;
    return static_cast<std::byte*>(slabs_.back().get()) + left_;
  }

  int device_;
  // Two locks, since the driver's thread gives blocks back and must not wait for a driver call.
  std::mutex idle_mutex_;
  std::multimap<std::size_t, void*> idle_;
  std::mutex slab_mutex_;
  std::vector<std::shared_ptr<void>> slabs_;
  std::size_t left_ = 0;
};

}  // namespace

Counters take_counters(int device, std::size_t bytes) {
  // Never destroyed: graphs may outlive static destructors.
  static auto& pools = *new Memo<int, std::unique_ptr<Pool>>;
  Pool& pool = *pools.get(device, [&] { return std::make_unique<Pool>(device); });
  const std::size_t size = std::bit_ceil(std::max(bytes, kSmallestBlock));
  return {{pool.take(size), [&pool, size](void* block) { pool.give_back(block, size); }}, size};
}

}  // namespace moefuse::cuda
