// When a test may skip for want of a GPU. tests/conftest.py has the same rule.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/launch/target.h"
#include "cuda/runtime/device.h"

namespace moefuse::test {

// nvidia-smi is asked because the library's own search for a GPU is under test.
inline bool gpu_is_required() {
  if (const char* const chosen = std::getenv("MOEFUSE_REQUIRE_GPU")) {
    return std::string_view(chosen) != "0";
  }
  static const bool has_gpu = std::system(
                                  "nvidia-smi --query-gpu=compute_cap --format=csv 2>&1 | grep "
                                  "-Eqx '([89]|1[0-2])[.][0-9]'") == 0;
  return has_gpu;
}

// Where a GPU is required there is never a reason: the test runs, and fails with the cause.
inline std::optional<std::string> why_skip_gpu(int device = 0) {
  std::optional<std::string> reason = cuda::why_unavailable(device);
  return reason && gpu_is_required() ? std::nullopt : reason;
}

// For what only Hopper's kernel has: FP8 tokens, and the fast path over several GPUs.
inline std::optional<std::string> why_skip_hopper() {
  if (cuda::why_unavailable(0)) return why_skip_gpu();
  if (cuda::target_of(0).is_hopper()) return std::nullopt;
  return "only Hopper's kernel has this";
}

}  // namespace moefuse::test
