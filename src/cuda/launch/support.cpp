// What the GPU kernels do not implement. Whatever passes here, they must compute in full.
#include <fmt/core.h>

#include "core/layout.h"
#include "cuda/launch/arguments.h"
#include "cuda/launch/backend.h"

namespace moefuse::cuda {
namespace {

using Reason = std::optional<std::string>;

bool is_gpu_format(DType dtype) {
  using enum DType;
  return dtype == kBF16 || dtype == kF16 || dtype == kF8E4M3 || dtype == kF4E2M1x2 ||
         dtype == kI4x2;
}

Reason check_weights(const std::string& name, const Tensor& weights) {
  if (!is_gpu_format(weights.dtype)) {
    return fmt::format(
        "{}: expected bfloat16, float16, float8_e4m3fn, MXFP4 or INT4 weights on the GPU, got {}",
        name, to_string(weights.dtype));
  }
  if (has_aligned_rows(is_transposed(weights) ? weights.transposed() : weights))
    return std::nullopt;
  return fmt::format(
      "{}: expected rising rows that start on multiples of 16 bytes on the GPU, got address {} "
      "and strides {}",
      name, weights.data, to_string(weights.strides));
}

Reason check_experts(const ExpertsSpec& experts, const std::string& prefix) {
  const auto on_cpu_alone = [&](const std::string& what) {
    return fmt::format("{}{}: not implemented on the GPU, only on the CPU", prefix, what);
  };
  for (const DType format : {experts.gate_up.dtype, experts.down.dtype}) {
    if (is_gguf(format)) return on_cpu_alone(to_string(format) + " weights");
  }
  if (auto reason = check_weights(prefix + "gate_up", experts.gate_up)) return reason;
  if (experts.up) {
    if (is_transposed(*experts.up) != is_transposed(experts.gate_up)) {
      return on_cpu_alone("up and a gate of which only one is transposed");
    }
    if (auto reason = check_weights(prefix + "up", *experts.up)) return reason;
  }
  return check_weights(prefix + "down", experts.down);
}

}  // namespace

Reason why_unsupported(const LayerSpec& spec) {
  if (auto reason = check_experts(spec.experts, "")) return reason;
  return spec.shared ? check_experts(*spec.shared, "shared.") : std::nullopt;
}

}  // namespace moefuse::cuda
