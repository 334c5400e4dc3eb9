#include <algorithm>
#include <array>
#include <string_view>

#include "cli/limits.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"

namespace moefuse::cli {
namespace {

// The card that was measured: reading memory, and cuBLAS's GEMMs of 8192 cubed.
constexpr std::string_view kMeasuredCard = "H100 80GB HBM3";
constexpr double kBytesPerSecond = 3.12e12;
constexpr double kFp8Flops = 1400e12;
constexpr double kBf16Flops = 795e12;
constexpr double kStartSeconds = 1.5e-6;
// Its memory clock in kHz times its bus width in bits, and its SMs.
constexpr double kClockTimesWidth = 2619000.0 * 5120;
constexpr double kMultiprocessors = 132;

// The cards that have its tensor cores. The H20's are cut down, so its SM count says little.
constexpr std::array<std::string_view, 3> kRelatedCards = {"H100", "H200", "H800"};

double clock_times_width(int device) {
  constexpr int kMemoryClockRate = 36;  // Of CUdevice_attribute.
  constexpr int kGlobalMemoryBusWidth = 37;
  int handle = 0;
  int kilohertz = 0;
  int bits = 0;
  cuda::driver().device_get(&handle, device);
  cuda::driver().device_get_attribute(&kilohertz, kMemoryClockRate, handle);
  cuda::driver().device_get_attribute(&bits, kGlobalMemoryBusWidth, handle);
  return static_cast<double>(kilohertz) * bits;
}

}  // namespace

std::optional<Limits> gpu_limits(int device, bool fp8) {
  const cuda::DeviceInfo& card = cuda::device_info(device);
  const auto is = [&](std::string_view name) { return card.name.find(name) != std::string::npos; };
  // A MIG slice has only part of the memory bus.
  if (is("MIG") || std::ranges::none_of(kRelatedCards, is)) return std::nullopt;

  Limits limits{.bytes_per_second = kBytesPerSecond,
                .flops_per_second = fp8 ? kFp8Flops : kBf16Flops,
                .start_seconds = kStartSeconds,
                .source = "measured on a card of this model"};
  if (is(kMeasuredCard)) return limits;
  limits.bytes_per_second *= clock_times_width(device) / kClockTimesWidth;
  limits.flops_per_second *= card.multiprocessors / kMultiprocessors;
  limits.source = "estimated from an H100's, by memory clock, bus width and SM count";
  return limits.bytes_per_second > 0 ? std::optional(limits) : std::nullopt;
}

}  // namespace moefuse::cli
