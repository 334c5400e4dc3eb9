// How fast the hardware can go at best.
#pragma once

#include <optional>
#include <string>

namespace moefuse::cli {

struct Limits {
  double bytes_per_second = 0;
  double flops_per_second = 0;
  // What a call costs before its first byte arrives.
  double start_seconds = 0;
  // Where the figures come from, in words.
  std::string source = {};
};

// Takes about half a second.
Limits measure_cpu_limits();

// For FP8 or 16-bit products. Nothing for a card whose limits are unknown.
std::optional<Limits> gpu_limits(int device, bool fp8);

}  // namespace moefuse::cli
