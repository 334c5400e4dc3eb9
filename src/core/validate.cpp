#include "core/validate.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "core/argument.h"
#include "core/fail.h"
#include "core/overlap.h"

namespace moefuse {
namespace {

constexpr std::int64_t kWidthMultiple = 32;
// Far above any model's, and low enough that sums of widths fit an int.
constexpr std::int64_t kMaxWidth = 1 << 20;

constexpr std::array kWeightTypes = {DType::kF32, DType::kF16, DType::kBF16, DType::kF8E4M3};
constexpr std::array kIdTypes = {DType::kI32, DType::kI64};

void check_range(std::string_view name, int value, int most, std::string_view limit) {
  if (value < 1 || value > most)
    fail("{}: expected 1 to {} ({}), got {}", name, most, limit, value);
}

void check_finite(std::string_view name, float value) {
  if (!std::isfinite(value)) fail("{}: expected a finite number, got {}", name, value);
}

void check_not_negative(std::string_view name, float value) {
  if (!std::isfinite(value) || value < 0.0F) {
    fail("{}: expected a finite number from 0 up, got {}", name, value);
  }
}

void check_groups(const Routing& routing) {
  if (routing.num_groups < 1 || routing.num_experts % routing.num_groups != 0) {
    fail("num_groups: expected a divisor of num_experts = {}, got {}", routing.num_experts,
         routing.num_groups);
  }
  const int group_size = routing.num_experts / routing.num_groups;
  check_range("top_groups", routing.top_groups, routing.num_groups, "num_groups");
  if (routing.top_groups * group_size < routing.top_k) {
    fail("top_groups: expected enough groups of size {} to hold top_k = {}, got {}", group_size,
         routing.top_k, routing.top_groups);
  }
  if (routing.num_groups > 1) {
    check_range("group_top", routing.group_top, group_size, "the experts in a group");
  }
}

void check_width(const Argument& weights, std::string_view letter, std::int64_t width) {
  if (width < 1 || width > kMaxWidth || width % kWidthMultiple != 0) {
    fail("{}: expected {} to be a multiple of {} from {} to {}, got {} in shape {}", weights.name,
         letter, kWidthMultiple, kWidthMultiple, kMaxWidth, width, to_string(weights.tensor.shape));
  }
}

std::int64_t scale_blocks(std::int64_t width) { return (width + kScaleBlock - 1) / kScaleBlock; }

void check_scale(const std::string& name, const std::optional<Tensor>& scale,
                 const Argument& weights, const Dims& shape, std::string_view axes) {
  const DType format = weights.tensor.dtype;
  if (format != DType::kF8E4M3) {
    if (!scale) return;
    fail("{}: expected none with {} weights, got shape {}", name, to_string(format),
         to_string(scale->shape));
  }
  if (!scale) {
    fail("{}: expected shape {} = {} with {} weights, got none", name, axes, to_string(shape),
         to_string(format));
  }
  Argument{name, *scale}
      .has_shape(shape, axes)
      .has_dtype(DType::kF32)
      .is_on_device_of(weights)
      .has_rows();
}

void check_floats(const Argument& values, const Dims& shape, std::string_view axes,
                  const Argument& neighbour) {
  values.has_shape(shape, axes).has_dtype(kFloatTypes).is_on_device_of(neighbour).has_rows();
}

void check_selection_bias(const Argument& bias, const Routing& routing, const Argument& neighbour) {
  bias.has_shape({routing.num_experts}, "[E]")
      .has_dtype(DType::kF32)
      .is_on_device_of(neighbour)
      .has_rows();
}

void check_activation(const Activation& activation, const std::string& prefix) {
  to_string(activation.kind);  // Throws for a value outside the enum.
  check_finite(prefix + "alpha", activation.alpha);
  check_finite(prefix + "up_bias", activation.up_bias);
  if (activation.clamp && !(std::isfinite(*activation.clamp) && *activation.clamp > 0.0F)) {
    fail("{}clamp: expected a finite number above 0, or none, got {}", prefix, *activation.clamp);
  }
  if (activation.clamp_after && !activation.clamp) {
    fail("{}clamp_after: expected a clamp to go with it, got none", prefix);
  }
}

// `prefix` tells the shared expert's arguments from the routed experts'.
void check_experts(const ExpertsSpec& spec, const std::string& prefix) {
  const std::string gate_up_name = prefix + "gate_up";
  const std::string down_name = prefix + "down";
  const Argument gate_up{gate_up_name, spec.gate_up};
  const Argument down{down_name, spec.down};

  gate_up.has_rank(3, "[E, 2I, H]").has_dtype(kWeightTypes).has_rows();
  const Dims& shape = spec.gate_up.shape;
  if (shape[0] < 1 || shape[0] > kMaxExperts) {
    fail("{}: expected 1 to {} experts, got shape {}", gate_up.name, kMaxExperts, to_string(shape));
  }
  if (shape[1] % 2 != 0) {
    fail("{}: expected shape [E, 2I, H], with as many up rows as gate rows, got {}", gate_up.name,
         to_string(shape));
  }
  const std::int64_t experts = shape[0];
  const std::int64_t inner = shape[1] / 2;
  const std::int64_t hidden = shape[2];
  check_width(gate_up, "H", hidden);
  check_width(gate_up, "I", inner);
  down.has_shape({experts, hidden, inner}, "[E, H, I]")
      .has_dtype_of(gate_up)
      .is_on_device_of(gate_up)
      .has_rows();

  check_scale(gate_up_name + "_scale", spec.gate_up_scale, gate_up,
              {experts, 2 * scale_blocks(inner), scale_blocks(hidden)},
              "[E, 2 ceil(I/128), ceil(H/128)]");
  check_scale(down_name + "_scale", spec.down_scale, down,
              {experts, scale_blocks(hidden), scale_blocks(inner)},
              "[E, ceil(H/128), ceil(I/128)]");
  if (spec.gate_up_bias) {
    check_floats({gate_up_name + "_bias", *spec.gate_up_bias}, {experts, 2 * inner}, "[E, 2I]",
                 gate_up);
  }
  if (spec.down_bias) {
    check_floats({down_name + "_bias", *spec.down_bias}, {experts, hidden}, "[E, H]", down);
  }
  check_activation(spec.activation, prefix);
}

void check_shared(const ExpertsSpec& shared, const ExpertsSpec& routed) {
  check_experts(shared, "shared.");
  Argument{"shared.gate_up", shared.gate_up}
      .has_shape({1, shared.gate_up.shape[1], routed.hidden_width()}, "[1, 2I, H]")
      .is_on_device_of({"gate_up", routed.gate_up});
}

void check_has_data(const std::string& name, const std::optional<Tensor>& tensor) {
  if (tensor) Argument{name, *tensor}.has_data();
}

void check_has_data(const ExpertsSpec& spec, const std::string& prefix) {
  check_has_data(prefix + "gate_up", spec.gate_up);
  check_has_data(prefix + "down", spec.down);
  check_has_data(prefix + "gate_up_scale", spec.gate_up_scale);
  check_has_data(prefix + "down_scale", spec.down_scale);
  check_has_data(prefix + "gate_up_bias", spec.gate_up_bias);
  check_has_data(prefix + "down_bias", spec.down_bias);
}

void check_hidden_states(const Argument& x, const ExpertsSpec& spec) {
  x.has_rank(2, "[T, H]").has_data();
  check_floats(x, {x.tensor.shape[0], spec.hidden_width()}, "[T, H]",
               {"the weights", spec.gate_up});
}

void check_output(const Argument& out, const Argument& x) {
  out.has_shape(x.tensor.shape, "[T, H]")
      .has_dtype_of(x)
      .is_on_device_of(x)
      .has_rows()
      .has_data()
      .is_writable();
  if (!same_view(out.tensor, x.tensor) && overlaps(out.tensor, x.tensor)) {
    fail("out: expected x itself or memory apart from it, got a view that partly overlaps x");
  }
}

void check_written_choice(const Choice& choice, const Routing& routing, const Argument& input) {
  const Argument ids{"ids", choice.ids};
  const Argument weights{"weights", choice.weights};
  ids.has_dtype(DType::kI32);
  weights.has_dtype(DType::kF32);
  for (const Argument& output : {ids, weights}) {
    output.has_shape({input.tensor.shape[0], routing.top_k}, "[T, k]")
        .is_on_device_of(input)
        .has_rows()
        .has_data()
        .is_writable()
        .is_apart_from(input);
  }
  weights.is_apart_from(ids);
}

}  // namespace

void validate(const Routing& routing) {
  check_range("num_experts", routing.num_experts, kMaxExperts, "the limit");
  check_range("top_k", routing.top_k, std::min(routing.num_experts, kMaxTopK),
              routing.num_experts < kMaxTopK ? "num_experts" : "the limit");
  to_string(routing.score);  // Throws for a value outside the enum.
  check_not_negative("norm_min", routing.norm_min);
  check_not_negative("norm_eps", routing.norm_eps);
  check_finite("scale", routing.scale);
  check_groups(routing);
}

void validate(const Activation& activation) { check_activation(activation, ""); }

void validate(const ExpertsSpec& spec) { check_experts(spec, ""); }

void validate(const LayerSpec& spec) {
  validate(spec.routing);
  validate(spec.experts);
  const int experts = spec.experts.num_experts();
  if (spec.routing.num_experts != experts) {
    fail("num_experts: expected {}, the experts in gate_up, got {}", experts,
         spec.routing.num_experts);
  }
  const Argument gate_up{"gate_up", spec.experts.gate_up};
  check_floats({"router_weight", spec.router_weight}, {experts, spec.experts.hidden_width()},
               "[E, H]", gate_up);
  if (spec.selection_bias) {
    check_selection_bias({"selection_bias", *spec.selection_bias}, spec.routing, gate_up);
  }
  if (spec.logit_bias) check_floats({"logit_bias", *spec.logit_bias}, {experts}, "[E]", gate_up);
  if (spec.shared) check_shared(*spec.shared, spec.experts);
}

void validate_has_data(const ExpertsSpec& spec) { check_has_data(spec, ""); }

void validate_has_data(const LayerSpec& spec) {
  check_has_data("router_weight", spec.router_weight);
  check_has_data("selection_bias", spec.selection_bias);
  check_has_data("logit_bias", spec.logit_bias);
  check_has_data(spec.experts, "");
  if (spec.shared) check_has_data(*spec.shared, "shared.");
}

void validate_route_call(const Tensor& logits, const Routing& routing,
                         const std::optional<Tensor>& selection_bias, const Choice& choice) {
  validate(routing);
  const Argument input{"logits", logits};
  input.has_rank(2, "[T, E]")
      .has_shape({logits.shape[0], routing.num_experts}, "[T, E]")
      .has_dtype(kFloatTypes)
      .has_rows()
      .has_data();
  check_written_choice(choice, routing, input);
  if (selection_bias) {
    const Argument bias{"selection_bias", *selection_bias};
    check_selection_bias(bias, routing, input);
    bias.has_data().is_apart_from({"ids", choice.ids}).is_apart_from({"weights", choice.weights});
  }
}

void validate_experts_call(const ExpertsSpec& spec, const Tensor& x, const Choice& choice,
                           const Tensor& out) {
  const Argument input{"x", x};
  const Argument ids{"ids", choice.ids};
  const Argument weights{"weights", choice.weights};
  const Argument output{"out", out};
  check_hidden_states(input, spec);

  // Ids may repeat, so k may exceed E.
  ids.has_rank(2, "[T, k]");
  const Dims shape{x.shape[0], choice.ids.shape[1]};
  if (shape[1] < 1 || shape[1] > kMaxTopK) {
    fail("ids: expected shape [T, k] with k from 1 to {}, got {}", kMaxTopK,
         to_string(choice.ids.shape));
  }
  ids.has_shape(shape, "[T, k]").has_dtype(kIdTypes).is_on_device_of(input).has_rows().has_data();
  check_floats(weights, shape, "[T, k]", input);
  weights.has_data();

  check_output(output, input);
  output.is_apart_from(ids).is_apart_from(weights);
}

void validate_layer_call(const LayerSpec& spec, const Tensor& x, const Tensor& out) {
  check_hidden_states({"x", x}, spec.experts);
  check_output({"out", out}, {"x", x});
}

void validate_router_call(const LayerSpec& spec, const Tensor& x, const Choice& choice) {
  check_hidden_states({"x", x}, spec.experts);
  check_written_choice(choice, spec.routing, {"x", x});
}

}  // namespace moefuse
