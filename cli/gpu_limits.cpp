#include "cli/limits.h"
#include "cuda/device.h"

namespace moefuse::cli {

std::optional<Limits> gpu_limits(int device, bool fp8) {
  if (cuda::device_info(device).name.find("H100 80GB HBM3") == std::string::npos) {
    return std::nullopt;
  }
  return Limits{.bytes_per_second = 3.12e12,
                .flops_per_second = fp8 ? 1400e12 : 795e12,
                .start_seconds = 1.5e-6,
                .source = "measured on a card of this model"};
}

}  // namespace moefuse::cli
