// What a GPU offers. That alone picks the kernel.
#pragma once

#include <optional>
#include <string>

namespace moefuse::cuda {

struct Target {
  // As NVRTC names it. It is a part of the cache's key.
  std::string_view architecture;
  // The folder of its kernels.
  std::string_view generation;
  // The most that one block may have.
  int shared_bytes = 0;
  // Zero for a GPU that is not there.
  int multiprocessors = 0;
};

inline constexpr Target kHopper = {"sm_90a", "sm90", 227 * 1024};

// Throws `DeviceError`, saying what is missing: the driver, the GPU, a Hopper GPU or NVRTC. Once a
// device has passed, this is cheap enough for every call.
const Target& target_of(int device);
// That reason, or nothing if `device` is usable.
std::optional<std::string> why_unavailable(int device);

}  // namespace moefuse::cuda
