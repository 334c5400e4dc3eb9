// What the GPU kernels do not implement. Whatever passes here, they must compute in full.
#include <fmt/core.h>

#include "cuda/launch/arguments.h"
#include "cuda/launch/backend.h"

namespace moefuse::cuda {
namespace {

using Reason = std::optional<std::string>;

Reason check_bank(const Bank& bank, std::string_view prefix) {
  const auto on_cpu_alone = [&](const std::string& what) {
    return fmt::format("{}{}: not implemented on the GPU, only on the CPU", prefix, what);
  };
  const Projection& gate = bank.interleaved ? *bank.interleaved : bank.gate;
  const Projection& up = bank.interleaved ? gate : bank.up;
  if (is_transposed(gate.weights) != is_transposed(up.weights)) {
    return on_cpu_alone("up and a gate of which only one is transposed");
  }
  for (const Projection* projection : {&gate, &up, &bank.down}) {
    const Tensor& weights = projection->weights;
    if (!projection->format().on_gpu) return on_cpu_alone(to_string(weights.dtype) + " weights");
    if (projection->format().has_global_scale && !has_aligned_rows(*projection->scales, 2)) {
      return on_cpu_alone("NVFP4 scales whose rows start at odd addresses");
    }
    if (has_aligned_rows(is_transposed(weights) ? weights.transposed() : weights)) continue;
    return fmt::format(
        "{}{}: expected rising rows that start on multiples of 16 bytes on the GPU, got address {} "
        "and strides {}",
        prefix, projection->name, weights.data, to_string(weights.strides));
  }
  return std::nullopt;
}

}  // namespace

Reason why_unsupported(const LayerParts& parts) {
  if (auto reason = check_bank(parts.routed, "")) return reason;
  return parts.shared ? check_bank(*parts.shared, "shared.") : std::nullopt;
}

}  // namespace moefuse::cuda
