// Finding GPUs, and making their contexts current.
#include "cuda/runtime/device.h"

#include <atomic>
#include <vector>

#include "core/fail.h"
#include "cuda/runtime/context.h"

namespace moefuse::cuda {
namespace {

struct Gpu {
  int handle = 0;
  DeviceInfo info;
  // Retained on first use, because a context takes hundreds of megabytes, and never released.
  std::atomic<cu::Handle> context = nullptr;
};

void describe(int index, Gpu& gpu) {
  driver().device_get(&gpu.handle, index);
  const auto attribute = [&gpu](int which) {
    int value = 0;
    driver().device_get_attribute(&value, which, gpu.handle);
    return value;
  };
  std::array<char, 256> name{};
  driver().device_get_name(name.data(), name.size() - 1, gpu.handle);
  gpu.info = {.name = name.data(),
              .multiprocessors = attribute(cu::kMultiprocessorCount),
              .l2_bytes = attribute(cu::kL2CacheSize),
              .architecture = 10 * attribute(cu::kComputeCapabilityMajor) +
                              attribute(cu::kComputeCapabilityMinor),
              .shared_bytes = attribute(cu::kMaxSharedBytesOptIn)};
  driver().get_version(&gpu.info.cuda_version);
}

std::vector<Gpu> find_gpus() {
  const int status = driver().init.unchecked(0);
  if (status == cu::kErrorNoDevice) return {};
  if (status != 0) cu::fail_call("cuInit", status);
  int count = 0;
  driver().device_get_count(&count);
  std::vector<Gpu> found(count);
  for (int index = 0; index < count; ++index) describe(index, found[index]);
  return found;
}

std::vector<Gpu>& gpus() {
  static auto& all = *new std::vector<Gpu>(find_gpus());
  return all;
}

Gpu& gpu_at(int device) {
  std::vector<Gpu>& all = gpus();
  if (all.empty()) fail<DeviceError>("the NVIDIA driver sees no GPU");
  const int count = static_cast<int>(all.size());
  if (device < 0 || device >= count) {
    fail<DeviceError>("expected a GPU index from 0 to {}, got {}", count - 1, device);
  }
  return all[device];
}

cu::Handle primary_context(int device) {
  Gpu& gpu = gpu_at(device);
  cu::Handle context = gpu.context.load(std::memory_order_acquire);
  if (context == nullptr) {
    // Threads that race here all get the same context.
    const RelaxedCapture relaxed;
    driver().primary_context_retain(&context, gpu.handle);
    gpu.context.store(context, std::memory_order_release);
  }
  return context;
}

}  // namespace

int device_count() {
  try {
    return static_cast<int>(gpus().size());
  } catch (const DeviceError&) {
    return 0;
  }
}

const DeviceInfo& device_info(int device) { return gpu_at(device).info; }

ContextScope::ContextScope(int device) {
  const cu::Handle wanted = primary_context(device);
  cu::Handle current = nullptr;
  driver().context_get_current(&current);
  if (current == wanted) return;
  driver().context_push(wanted);
  pushed_ = true;
}

ContextScope::~ContextScope() {
  cu::Handle popped = nullptr;
  if (pushed_) driver().context_pop.unchecked(&popped);
}

}  // namespace moefuse::cuda
