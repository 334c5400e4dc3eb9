#include "cuda/runtime/device.h"

#include <charconv>
#include <optional>

#include "core/fail.h"
#include "cuda/launch/target.h"
#include "moefuse/tensor.h"

namespace moefuse {
namespace {

std::optional<int> gpu_index(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (name == "cuda") return 0;
  if (!name.starts_with(kPrefix)) return std::nullopt;
  const char* const end = name.data() + name.size();
  int index = 0;
  const auto [stop, error] = std::from_chars(name.data() + kPrefix.size(), end, index);
  if (error != std::errc() || stop != end || index < 0) return std::nullopt;
  return index;
}

Device best_device() {
  for (int index = 0; index < cuda::device_count(); ++index) {
    if (!cuda::why_unavailable(index)) return Device::cuda(index);
  }
  return Device::cpu();
}

}  // namespace

Device find_device(std::string_view name) {
  if (name == "cpu") return Device::cpu();
  if (name == "auto") return best_device();
  const std::optional<int> index = gpu_index(name);
  if (!index) fail("device: expected auto, cpu, cuda or cuda:N, got '{}'", name);
  cuda::target_of(*index);
  return Device::cuda(*index);
}

void synchronize(Device device, Stream stream) {
  if (device.kind == DeviceKind::kCuda) cuda::synchronize(device.index, stream);
}

}  // namespace moefuse
