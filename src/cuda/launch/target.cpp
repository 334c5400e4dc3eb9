#include "cuda/launch/target.h"

#include "core/fail.h"
#include "cuda/jit/nvrtc.h"
#include "cuda/runtime/context.h"
#include "cuda/runtime/memo.h"

namespace moefuse::cuda {
namespace {

Target find_target(int device) {
  const DeviceInfo& gpu = device_info(device);
  if (gpu.architecture != 90) {
    fail<DeviceError>("expected a Hopper GPU (compute capability 9.0), got {} ({}.{})", gpu.name,
                      gpu.architecture / 10, gpu.architecture % 10);
  }
  int version = 0;
  driver().get_version(&version);
  // A driver loads the cubins of any toolkit up to its own major version.
  if (nvrtc().major > version / 1000) {
    fail<DeviceError>(
        "the driver is for CUDA {0}, and cannot load kernels from NVRTC {1} ({2}); update it, or "
        "set MOEFUSE_NVRTC to a libnvrtc.so.{0}",
        version / 1000, nvrtc().major, nvrtc().file.string());
  }
  Target target = kHopper;
  target.multiprocessors = gpu.multiprocessors;
  return target;
}

const Target& remembered_target(int device) {
  static auto& targets = *new Memo<int, Target>;
  return targets.get(device, [&] { return find_target(device); });
}

}  // namespace

std::optional<std::string> why_unavailable(int device) {
  try {
    remembered_target(device);
    return std::nullopt;
  } catch (const DeviceError& error) {
    return error.what();
  }
}

const Target& target_of(int device) {
  if (const auto reason = why_unavailable(device)) {
    fail<DeviceError>("cuda:{} cannot be used: {}", device, *reason);
  }
  return remembered_target(device);
}

}  // namespace moefuse::cuda
