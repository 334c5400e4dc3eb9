// What a GPU offers. That alone picks the kernel.
#pragma once

#include <optional>
#include <string>

namespace moefuse::cuda {

struct Target {
  // The compute capability, such as 86.
  int number = 0;
  // The most that one block may have.
  int shared_bytes = 0;
  // The first release of NVRTC that knows it, such as 1208 for 12.8.
  int oldest_nvrtc = 0;
  // It stands in for another GPU, so the driver assembles its kernels from PTX.
  bool is_borrowed = false;
  // Zero for a GPU that is not there.
  int multiprocessors = 0;

  bool is_hopper() const { return number == 90; }
  // Such as "sm_86".
  std::string name() const { return "sm_" + std::to_string(number); }
  // As NVRTC names what it makes. It is a part of the cache's key.
  std::string architecture() const;
  // The folder of its kernels.
  std::string_view generation() const { return is_hopper() ? "sm90" : "sm80"; }
  bool operator==(const Target&) const = default;
};

// Those that moefuse has kernels for. Throws `ArgumentError`, which starts with `setting`, for
// another name.
Target target_named(std::string_view name, std::string_view setting);
// The one that MOEFUSE_ARCH names, if it is set.
std::optional<Target> forced_target();

inline constexpr Target kHopper = {90, 227 << 10, 1204};

// It reads MOEFUSE_ARCH and MOEFUSE_MULTIPROCESSORS. Throws `DeviceError`, saying what is missing:
// the driver, the GPU, one from Ampere on, or NVRTC. It is cheap enough for every call.
Target target_of(int device);
// That reason, or nothing if `device` is usable.
std::optional<std::string> why_unavailable(int device);
// Throws `DeviceError` if NVRTC is too old for it.
void require_compiler_for(const Target& target);

}  // namespace moefuse::cuda
