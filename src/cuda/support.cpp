// What the GPU kernels do not implement. Whatever passes here, they must compute in full.
#include <fmt/core.h>

#include <algorithm>
#include <initializer_list>

#include "core/layout.h"
#include "cuda/arguments.h"
#include "cuda/backend.h"

namespace moefuse::cuda {
namespace {

using Reason = std::optional<std::string>;

struct Option {
  std::string_view name;
  bool is_used;
};

Reason first_used(std::string_view prefix, std::initializer_list<Option> options) {
  const Option* option = std::ranges::find_if(options, &Option::is_used);
  if (option == options.end()) return std::nullopt;
  return fmt::format("{}{}: not implemented on the GPU, only on the CPU", prefix, option->name);
}

Reason check_weights(const std::string& name, const Tensor& weights,
                     const std::optional<Tensor>& scales, int parts) {
  if (is_transposed(weights)) return first_used(name, {{" stored transposed", true}});
  if (weights.dtype != DType::kF8E4M3) {
    return fmt::format("{}: expected float8_e4m3fn weights on the GPU, got {}", name,
                       to_string(weights.dtype));
  }
  const auto blocks = [](std::int64_t width) { return (width + kScaleBlock - 1) / kScaleBlock; };
  const Dims shape = {weights.shape[0], parts * blocks(weights.shape[1] / parts),
                      blocks(weights.shape[2])};
  if (scales && (scales->dtype != DType::kF32 || scales->shape != shape)) {
    return fmt::format(
        "{0}_scale: expected float32 {1} on the GPU, for blocks of {2} x {2}, got {3} {4}", name,
        to_string(shape), kScaleBlock, to_string(scales->dtype), to_string(scales->shape));
  }
  if (has_aligned_rows(weights)) return std::nullopt;
  return fmt::format(
      "{}: expected rising rows that start on multiples of 16 bytes on the GPU, got address {} "
      "and strides {}",
      name, weights.data, to_string(weights.strides));
}

Reason check_experts(const ExpertsSpec& experts, const std::string& prefix) {
  for (const DType format : {experts.gate_up.dtype, experts.down.dtype}) {
    if (is_gguf(format)) return first_used(prefix, {{to_string(format) + " weights", true}});
  }
  if (experts.up) return first_used(prefix, {{"up apart from gate_up", true}});
  if (experts.activation.kind != ActivationKind::kSwiGlu) {
    return fmt::format("{}activation: expected swiglu on the GPU, got {}", prefix,
                       to_string(experts.activation.kind));
  }
  if (auto reason = first_used(prefix, {{"interleaved", experts.interleaved},
                                        {"weight_on_input", experts.weight_on_input},
                                        {"identity_experts", experts.identity_experts != 0}})) {
    return reason;
  }
  if (auto reason = check_weights(prefix + "gate_up", experts.gate_up, experts.gate_up_scale, 2)) {
    return reason;
  }
  if (experts.precise) {
    return fmt::format("{}precise: not implemented on the GPU, whose activations are FP8", prefix);
  }
  return check_weights(prefix + "down", experts.down, experts.down_scale, 1);
}

}  // namespace

Reason why_unsupported(const LayerSpec& spec) {
  if (auto reason = check_experts(spec.experts, "")) return reason;
  if (auto reason = spec.shared ? check_experts(*spec.shared, "shared.") : std::nullopt) {
    return reason;
  }
  // `Experts` alone has no router weight.
  const bool has_own_width =
      spec.router_weight.rank() > 0 && spec.router_width() != spec.experts.hidden_width();
  return first_used("", {{"router_weight of another width than the experts'", has_own_width},
                         {"selection_bias with rows to choose from",
                          spec.selection_bias && spec.selection_bias->rank() > 1},
                         {"shared_gate", spec.shared_gate.has_value()},
                         {"expert_scale", spec.expert_scale.has_value()},
                         {"expert_table", spec.expert_table.has_value()}});
}

Reason why_unsupported(const Extras& extras) {
  return first_used("", {{"router_input", extras.router_input.has_value()},
                         {"token_ids", extras.token_ids.has_value()},
                         {"bias_rows", extras.bias_rows.has_value()},
                         {"replay", extras.replay.has_value()},
                         {"record", extras.record.has_value()},
                         {"counts", extras.counts.has_value()}});
}

}  // namespace moefuse::cuda
