#include <bit>
#include <limits>

#include "core/fail.h"
#include "cuda/runtime/context.h"

namespace moefuse::cuda {
namespace {

// The driver's limit for a 2-D copy, CU_DEVICE_ATTRIBUTE_MAX_PITCH.
constexpr std::size_t kMaxPitch = std::numeric_limits<int>::max();

cu::Address address_of(const void* pointer) { return std::bit_cast<cu::Address>(pointer); }

}  // namespace

std::shared_ptr<void> allocate(int device, std::size_t bytes) {
  const ContextScope context(device);
  if (bytes == 0) return nullptr;
  const RelaxedCapture relaxed;
  cu::Address address = 0;
  const int status = driver().mem_alloc.unchecked(&address, bytes);
  if (status == cu::kErrorOutOfMemory) {
    fail<DeviceError>("cuda:{} is out of memory: could not allocate {} bytes", device, bytes);
  }
  if (status != 0) cu::fail_call("cuMemAlloc", status);
  return own(device, std::bit_cast<void*>(address),
             [](void* data) { driver().mem_free(address_of(data)); });
}

std::shared_ptr<void> allocate_mapped(int device, std::size_t bytes) {
  const ContextScope context(device);
  const RelaxedCapture relaxed;
  void* data = nullptr;
  driver().mem_alloc_host(&data, bytes);
  return own(device, data, [](void* dropped) { driver().mem_free_host(dropped); });
}

void copy_rows(int device, const void* source, std::size_t source_pitch, void* destination,
               std::size_t destination_pitch, std::size_t row_bytes, std::size_t rows) {
  if (rows == 0 || row_bytes == 0) return;
  const ContextScope context(device);
  const RelaxedCapture relaxed;
  const cu::Address from = address_of(source);
  const cu::Address to = address_of(destination);
  const auto fits = [&](std::size_t pitch) { return pitch >= row_bytes && pitch <= kMaxPitch; };

  if (rows == 1 || (source_pitch == row_bytes && destination_pitch == row_bytes)) {
    driver().copy(to, from, rows * row_bytes);
  } else if (fits(source_pitch) && fits(destination_pitch)) {
    const cu::Copy2D plan{.source = {.address = from, .pitch = source_pitch},
                          .destination = {.address = to, .pitch = destination_pitch},
                          .row_bytes = row_bytes,
                          .rows = rows};
    driver().copy_2d(&plan);
  } else {
    for (std::size_t row = 0; row < rows; ++row) {
      driver().copy(to + row * destination_pitch, from + row * source_pitch, row_bytes);
    }
  }
  // A copy from pageable memory returns once it is staged, and one within the device at once.
  // Kernels on a non-blocking stream would not wait for either.
  driver().stream_synchronize(nullptr);
}

void fill_bytes(int device, void* destination, std::uint8_t value, std::size_t bytes,
                Stream stream) {
  if (bytes == 0) return;
  const ContextScope context(device);
  driver().fill_async(address_of(destination), value, bytes, stream.handle);
}

}  // namespace moefuse::cuda
