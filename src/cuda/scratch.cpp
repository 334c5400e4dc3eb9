#include "cuda/scratch.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <thread>
#include <tuple>
#include <vector>

#include "cuda/device.h"
#include "cuda/memo.h"

namespace moefuse::cuda {
namespace {

constexpr std::size_t kSmallestBuffer = std::size_t{8} << 20;
// CU_STREAM_PER_THREAD, which names a different stream in each thread.
constexpr std::uintptr_t kPerThreadStream = 2;

}  // namespace

struct StreamScratch {
  std::mutex mutex;
  std::shared_ptr<void> buffer;
  std::size_t bytes = 0;
  bool is_in_graph = false;
  // Outgrown buffers that a graph may still replay on, or that could not be freed mid-capture.
  std::vector<std::shared_ptr<void>> kept;

  void grow(int device, std::size_t needed, bool capturing) {
    // Doubling bounds what is kept. A buffer that is freed only needs room to stop creeping up.
    const bool keep = buffer && (is_in_graph || capturing);
    const std::size_t wanted =
        std::max({kSmallestBuffer, needed + needed / 8, keep ? 2 * bytes : 0});
    if (keep) kept.push_back(buffer);
    // Left empty, and so usable, if the allocation fails.
    buffer.reset();
    bytes = 0;
    is_in_graph = false;
    buffer = allocate(device, wanted);
    // On a stream of its own, so that it happens now even if the caller's is capturing. Beyond the
    // counters, padding is read and never used, which a sanitizer would otherwise report.
    const std::shared_ptr<void> zeroing = create_stream(device);
    fill_bytes(device, buffer.get(), 0, wanted, {zeroing.get()});
    synchronize(device, {zeroing.get()});
    bytes = wanted;
  }
};

namespace {

StreamScratch& scratch_of(int device, Stream stream) {
  using Key = std::tuple<std::uintptr_t, int, std::thread::id>;
  // Never destroyed: graphs may outlive static destructors.
  static auto& all = *new Memo<Key, std::unique_ptr<StreamScratch>>;

  const auto handle = std::bit_cast<std::uintptr_t>(stream.handle);
  const auto thread = handle == kPerThreadStream ? std::this_thread::get_id() : std::thread::id();
  return *all.get({handle, device, thread}, [] { return std::make_unique<StreamScratch>(); });
}

}  // namespace

ScratchLease::ScratchLease(int device, Stream stream)
    : scratch_(scratch_of(device, stream)),
      lock_(scratch_.mutex),
      device_(device),
      is_capturing_(is_capturing(device, stream)) {}

void* ScratchLease::data() const { return scratch_.buffer.get(); }

void* ScratchLease::reserve(std::size_t bytes) {
  if (bytes > scratch_.bytes) scratch_.grow(device_, bytes, is_capturing_);
  scratch_.is_in_graph |= is_capturing_;
  return data();
}

}  // namespace moefuse::cuda
