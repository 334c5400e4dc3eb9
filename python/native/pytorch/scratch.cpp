#include "pytorch/scratch.h"

#include <bit>
#include <cstdint>

#include "core/fail.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/scratch.h"

namespace moefuse::python {
namespace {

// From the C interface of libtorch_cuda. Each returns 0 on success, and none needs the GIL.
struct {
  int (*enter_device)(std::int32_t device, void** guard);
  int (*leave_device)(void* guard);
  int (*allocate)(std::uint64_t bytes, void** memory);
  int (*release)(void* memory);
} pytorch;

thread_local bool is_on_pytorch_stream = true;

// PyTorch allocates for the current stream of its current device.
void* allocate(int device, std::size_t bytes) {
  if (!is_on_pytorch_stream) return nullptr;
  static const bool has_other_devices = cuda::device_count() > 1;
  void* guard = nullptr;
  if (has_other_devices && pytorch.enter_device(device, &guard) != 0) {
    fail<DeviceError>("PyTorch cannot use cuda:{}", device);
  }
  void* memory = nullptr;
  const int status = pytorch.allocate(bytes, &memory);
  if (guard != nullptr) pytorch.leave_device(guard);
  if (status != 0) {
    // In PyTorch's words, which searches for a batch size look for.
    fail<DeviceError>(
        "CUDA out of memory. PyTorch could not allocate {} bytes of scratch memory on cuda:{}",
        bytes, device);
  }
  return memory;
}

constexpr cuda::HostAllocator kAllocator = {allocate,
                                            [](void* memory) { pytorch.release(memory); }};

template <typename Function>
void read_function(Arguments& arguments, Function*& function) {
  function = std::bit_cast<Function*>(arguments.long_integer("function"));
}

}  // namespace

TVMFFIAny use_pytorch_scratch(Arguments& arguments) {
  read_function(arguments, pytorch.enter_device);
  read_function(arguments, pytorch.leave_device);
  read_function(arguments, pytorch.allocate);
  read_function(arguments, pytorch.release);
  cuda::set_host_allocator(&kAllocator);
  return kNone;
}

TVMFFIAny set_on_pytorch_stream(Arguments& arguments) {
  is_on_pytorch_stream = arguments.boolean("is_on_pytorch_stream");
  return kNone;
}

}  // namespace moefuse::python
