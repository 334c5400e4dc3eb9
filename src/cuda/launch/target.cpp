#include "cuda/launch/target.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "core/fail.h"
#include "cuda/jit/nvrtc.h"
#include "cuda/runtime/context.h"

namespace moefuse::cuda {
namespace {

// From the table of compute capabilities in CUDA's programming guide.
constexpr auto kTargets = std::to_array<Target>({{80, 163 << 10, 1204},
                                                 {86, 99 << 10, 1204},
                                                 {87, 163 << 10, 1204},
                                                 {89, 99 << 10, 1204},
                                                 kHopper,
                                                 {100, 227 << 10, 1208},
                                                 {103, 227 << 10, 1209},
                                                 {110, 227 << 10, 1300},
                                                 {120, 99 << 10, 1208},
                                                 {121, 99 << 10, 1209}});

std::string_view variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

Target own_target(const DeviceInfo& gpu) {
  const auto* const found = std::ranges::find(kTargets, gpu.architecture, &Target::number);
  if (found != kTargets.end()) return *found;
  const std::string got =
      fmt::format("{} ({}.{})", gpu.name, gpu.architecture / 10, gpu.architecture % 10);
  if (gpu.architecture < kTargets[0].number) {
    fail<DeviceError>("expected a GPU from Ampere on (compute capability 8.0), got {}", got);
  }
  fail<DeviceError>(
      "expected a compute capability that moefuse knows, got {}; try MOEFUSE_ARCH=sm_86", got);
}

Target borrowed_target(Target target, const DeviceInfo& gpu) {
  // Hopper's instructions are its own.
  if (target.number > gpu.architecture || target.is_hopper()) {
    fail<DeviceError>("MOEFUSE_ARCH: expected an architecture that {} (sm_{}) can run, got {}",
                      gpu.name, gpu.architecture, target.name());
  }
  target.is_borrowed = true;
  target.shared_bytes = std::min(target.shared_bytes, gpu.shared_bytes);
  return target;
}

int usable_multiprocessors(const DeviceInfo& gpu) {
  const std::string_view text = variable("MOEFUSE_MULTIPROCESSORS");
  if (text.empty()) return gpu.multiprocessors;
  int count = 0;
  if (std::from_chars(text.begin(), text.end(), count).ptr != text.end() || count < 1) {
    fail<DeviceError>("MOEFUSE_MULTIPROCESSORS: expected a number from 1 up, got '{}'", text);
  }
  return std::min(count, gpu.multiprocessors);
}

Target find_target(int device) {
  const DeviceInfo& gpu = device_info(device);
  const std::optional<Target> forced = forced_target();
  Target target = forced && forced->number != gpu.architecture ? borrowed_target(*forced, gpu)
                                                               : own_target(gpu);
  target.multiprocessors = usable_multiprocessors(gpu);
  require_compiler_for(target);
  // A driver loads the cubins of any toolkit up to its own major version, but no later one's PTX.
  const int major = gpu.cuda_version / 1000;
  const int minor = gpu.cuda_version % 1000 / 10;
  if (std::pair(nvrtc().major, target.is_borrowed ? nvrtc().minor : 0) > std::pair(major, minor)) {
    fail<DeviceError>(
        "the driver is for CUDA {0}.{1}, and cannot load kernels from NVRTC {2}.{3} ({4}); update "
        "it, or "
        "set MOEFUSE_NVRTC to a libnvrtc.so.{0}{5}",
        major, minor, nvrtc().major, nvrtc().minor, nvrtc().file.string(),
        target.is_borrowed ? " that is no newer" : "");
  }
  return target;
}

}  // namespace

std::string Target::architecture() const {
  return fmt::format("{}_{}{}", is_borrowed ? "compute" : "sm", number, is_hopper() ? "a" : "");
}

Target target_named(std::string_view name, std::string_view setting) {
  std::vector<std::string> names;
  for (const Target& target : kTargets) {
    if (name == names.emplace_back(target.name())) return target;
  }
  fail("{}: expected one of {}, got '{}'", setting, fmt::join(names, ", "), name);
}

std::optional<Target> forced_target() {
  const std::string_view name = variable("MOEFUSE_ARCH");
  return name.empty() ? std::nullopt : std::optional(target_named(name, "MOEFUSE_ARCH"));
}

void require_compiler_for(const Target& target) {
  if (100 * nvrtc().major + nvrtc().minor >= target.oldest_nvrtc) return;
  fail<DeviceError>("{}: expected NVRTC {}.{} or later for {}, got {}.{}", nvrtc().file.string(),
                    target.oldest_nvrtc / 100, target.oldest_nvrtc % 100, target.name(),
                    nvrtc().major, nvrtc().minor);
}

std::optional<std::string> why_unavailable(int device) {
  try {
    find_target(device);
    return std::nullopt;
  } catch (const DeviceError& error) {
    return error.what();
  }
}

Target target_of(int device) {
  try {
    return find_target(device);
  } catch (const DeviceError& error) {
    fail<DeviceError>("cuda:{} cannot be used: {}", device, error.what());
  }
}

}  // namespace moefuse::cuda
