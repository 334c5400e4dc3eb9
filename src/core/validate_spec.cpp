#include <algorithm>
#include <cmath>
#include <string>

#include "core/argument.h"
#include "core/fail.h"
#include "core/fields.h"
#include "core/parts.h"
#include "core/validate.h"

namespace moefuse {
namespace {

std::vector<DType> weight_types() {
  std::vector<DType> codes;
  for (const Format& format : kFormats) {
    if (find_format(format.code) == &format) codes.push_back(format.code);
  }
  return codes;
}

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

bool is_width(std::int64_t width, std::int64_t multiple = kWidthMultiple) {
  return width > 0 && width <= kMaxWidth && width % multiple == 0;
}

void check_width(const Argument& weights, std::string_view letter, std::int64_t width,
                 std::int64_t multiple) {
  if (!is_width(width, multiple)) {
    fail("{}: expected {} to be a multiple of {} from {} to {}, got {} in shape {}", weights.name,
         letter, multiple, multiple, kMaxWidth, width, to_string(weights.tensor.shape));
  }
}

// The name of a last axis of `width` values.
std::string packed_axis(std::string_view width, int packing) {
  return packing == 1 ? std::string(width) : fmt::format("{}/{}", width, packing);
}

void check_storage(const Argument& weights) {
  const bool turn =
      is_transposed(weights.tensor) && !find_format(weights.tensor.dtype)->is_quantised();
  Argument{weights.name, turn ? weights.tensor.transposed() : weights.tensor}.has_rows();
}

void check_bound(const std::string& name, std::optional<float> bound) {
  if (bound && !(std::isfinite(*bound) && *bound > 0.0F)) {
    fail("{}: expected a finite number above 0, or none, got {}", name, *bound);
  }
}

void check_activation(const Activation& activation, const std::string& prefix) {
  const std::string kind = to_string(activation.kind);  // Throws for a value outside the enum.
  const auto belongs_to = [&](ActivationKind owner, std::string_view field, bool is_set) {
    if (!is_set || activation.kind == owner) return;
    fail("{}{}: expected the activation {} to go with it, got {}", prefix, field, to_string(owner),
         kind);
  };
  belongs_to(ActivationKind::kSwiGlu, "alpha", activation.alpha != 1.0F);
  belongs_to(ActivationKind::kSwiGlu, "up_bias", activation.up_bias != 0.0F);
  belongs_to(ActivationKind::kSwiGlu, "clamp", activation.clamp.has_value());
  belongs_to(ActivationKind::kSitu, "gate_cap", activation.gate_cap.has_value());
  belongs_to(ActivationKind::kSitu, "up_cap", activation.up_cap.has_value());
  check_finite(prefix + "alpha", activation.alpha);
  check_finite(prefix + "up_bias", activation.up_bias);
  check_bound(prefix + "clamp", activation.clamp);
  check_bound(prefix + "gate_cap", activation.gate_cap);
  check_bound(prefix + "up_cap", activation.up_cap);
  if (activation.clamp_after && !activation.clamp) {
    fail("{}clamp_after: expected a clamp to go with it, got none", prefix);
  }
}

// The length of a last axis of `width` values.
std::int64_t elements_in(const Argument& weights, std::string_view letter, std::int64_t width) {
  const int packing = values_per_element(weights.tensor.dtype);
  if (width % packing != 0) {
    fail("{}: expected {} to be whole blocks of {} for {} weights, got {}", weights.name, letter,
         packing, to_string(weights.tensor.dtype), width);
  }
  return width / packing;
}

void check_down(const Argument& down, const Argument& gate_up, std::int64_t hidden,
                std::int64_t inner) {
  const DType first = gate_up.tensor.dtype;
  const DType own = down.tensor.dtype;
  const auto mixes = [](DType code) {
    return find_format(code) != nullptr && find_format(code)->scales != Scales::kInTensor;
  };
  const bool may_differ = (is_gguf(first) || is_gguf(own)) && mixes(first) && mixes(own);
  if (!may_differ) down.has_dtype_of(gate_up);
  down.has_shape({gate_up.tensor.shape[0], hidden, elements_in(down, "I", inner)},
                 fmt::format("[E, H, {}]", packed_axis("I", values_per_element(own))))
      .is_on_device_of(gate_up);
  check_storage(down);
}

void check_matrices(const Argument& gate_up, const Argument& down, bool has_both) {
  gate_up.has_rank(3, has_both ? "[E, 2I, H]" : "[E, I, H]").has_dtype(weight_types());
  check_storage(gate_up);
  const Dims& shape = gate_up.tensor.shape;
  if (shape[0] < 1 || shape[0] > kMaxExperts) {
    fail("{}: expected 1 to {} experts, got shape {}", gate_up.name, kMaxExperts, to_string(shape));
  }
  if (has_both && shape[1] % 2 != 0) {
    fail("{}: expected shape [E, 2I, H], with as many up rows as gate rows, got {}", gate_up.name,
         to_string(shape));
  }
  const int packing = values_per_element(gate_up.tensor.dtype);
  const std::int64_t inner = has_both ? shape[1] / 2 : shape[1];
  const std::int64_t hidden = shape[2] * packing;
  check_width(gate_up, "H", hidden, kWidthMultiple);
  check_width(gate_up, "I", inner, expert_width_multiple(gate_up.tensor.dtype));
  check_down(down, gate_up, hidden, inner);
}

void check_up(const ExpertsSpec& spec, const Argument& gate, const std::string& prefix) {
  const std::string name = prefix + "up";
  if (!spec.up) {
    for_each_tensor(spec, [&](const std::string& field, const Tensor&) {
      if (field.starts_with("up_"))
        fail("{}{}: expected {} to go with it, got none", prefix, field, name);
    });
    return;
  }
  if (!spec.activation.has_gate() || spec.interleaved) {
    fail("{}: expected none with {}", name,
         spec.interleaved ? "interleaved rows" : "an activation that has no gate");
  }
  const Argument up{name, *spec.up};
  if (!is_gguf(gate.tensor.dtype) || !is_gguf(up.tensor.dtype)) up.has_dtype_of(gate);
  Dims shape = gate.tensor.shape;
  shape[2] = elements_in(up, "H", shape[2] * values_per_element(gate.tensor.dtype));
  up.has_shape(shape, "of the gate").is_on_device_of(gate);
  check_storage(up);
  if (!spec.gate_up_scale) return;
  const std::string scale_name = prefix + "gate_up_scale";
  if (!spec.up_scale) fail("{}_scale: expected scales like {}, got none", name, scale_name);
  Argument{name + "_scale", *spec.up_scale}
      .has_shape(spec.gate_up_scale->shape, "of the gate's scales")
      .has_dtype_of({scale_name, *spec.gate_up_scale});
}

void check_map(const Argument& map, const ExpertsSpec& spec) {
  map.has_rank(1, "[E]")
      .has_dtype(DType::kI32)
      .is_on_device_of({"gate_up", spec.gate_up})
      .has_rows();
  if (map.tensor.shape[0] < 1 || map.tensor.shape[0] > kMaxExperts) {
    fail("expert_map: expected 1 to {} entries, got {}", kMaxExperts, map.tensor.shape[0]);
  }
  if (spec.identity_experts > 0) {
    fail("identity_experts: expected none beside an expert_map, as every rank would add them");
  }
}

void check_activation_format(const ExpertsSpec& spec, const std::string& prefix) {
  if (!spec.activations) return;
  const std::string name = to_string(*spec.activations);
  if (spec.precise) fail("{}activations: expected none beside precise, got {}", prefix, name);
  const Bank bank(spec);
  if (bank.takes_fp8_activations()) return;
  fail(
      "{}activations: {} is not implemented for these {} weights; it takes MXFP4 with E8M0 "
      "scales in each row, or FP8 in blocks of 128 x 128 or whole rows",
      prefix, name, bank.up.format().name);
}

// `prefix` tells the shared expert's arguments from the routed experts'.
void check_experts(const ExpertsSpec& spec, const std::string& prefix) {
  const std::string gate_up_name = prefix + "gate_up";
  const std::string down_name = prefix + "down";
  const Argument gate_up{gate_up_name, spec.gate_up};
  const Argument down{down_name, spec.down};
  const bool has_gate = spec.activation.has_gate();

  check_activation(spec.activation, prefix);
  if (spec.interleaved && !has_gate) {
    fail("{}interleaved: expected an activation with a gate, got {}", prefix,
         to_string(spec.activation.kind));
  }
  check_matrices(gate_up, down, has_gate && !spec.up);
  check_up(spec, gate_up, prefix);
  if (spec.precise && (is_gguf(spec.gate_up.dtype) || is_gguf(spec.down.dtype))) {
    fail("{}precise: not implemented for GGUF formats, whose activations have 8 bits", prefix);
  }
  validate_projections(spec, prefix);
  check_activation_format(spec, prefix);
  const int experts = spec.num_experts();
  if (spec.identity_experts < 0 || spec.identity_experts > kMaxExperts - experts) {
    fail("{}identity_experts: expected 0 to {} beside {} experts, got {}", prefix,
         kMaxExperts - experts, experts, spec.identity_experts);
  }
}

void check_shared(const ExpertsSpec& shared, const ExpertsSpec& routed) {
  if (routed.expert_map) {
    fail("shared: expected no shared expert beside an expert_map, as every rank would add it");
  }
  if (shared.expert_map) fail("shared.expert_map: expected none for a shared expert");
  if (shared.output_scale != 1.0F) {
    fail("shared.output_scale: expected 1, got {}", shared.output_scale);
  }
  check_experts(shared, "shared.");
  const int packing = values_per_element(shared.gate_up.dtype);
  if (routed.hidden_width() % packing != 0) {
    fail("shared.gate_up: expected H = {}, got {}", routed.hidden_width(), shared.hidden_width());
  }
  Argument{"shared.gate_up", shared.gate_up}
      .has_shape({1, shared.gate_up.shape[1], routed.hidden_width() / packing},
                 fmt::format("[1, 2I, {}]", packed_axis("H", packing)))
      .is_on_device_of({"gate_up", routed.gate_up});
  if (shared.identity_experts != 0) {
    fail("shared.identity_experts: expected 0, got {}", shared.identity_experts);
  }
}

void check_router(const LayerSpec& spec, const Argument& neighbour) {
  const int experts = spec.routing.num_experts;
  const Dims& shape = spec.router_weight.shape;
  const std::int64_t width =
      shape.rank() == 2 && is_width(shape[1]) ? shape[1] : spec.experts.hidden_width();
  if (spec.has_router_weight()) {
    check_floats({"router_weight", spec.router_weight}, {experts, width}, "[E, H]", neighbour);
  } else if (spec.logit_bias || spec.router_has_own_input) {
    fail("{}: expected a router_weight to go with it, got none",
         spec.logit_bias ? "logit_bias" : "router_has_own_input");
  }
  if (spec.selection_bias) {
    const Tensor& bias = *spec.selection_bias;
    const bool has_rows = bias.rank() == 2 && bias.shape[0] > 0;
    Argument{"selection_bias", bias}
        .has_shape(has_rows ? Dims{bias.shape[0], experts} : Dims{experts},
                   has_rows ? "[B, E]" : "[E]")
        .has_dtype(DType::kF32)
        .is_on_device_of(neighbour)
        .has_rows();
  }
  if (spec.logit_bias) check_floats({"logit_bias", *spec.logit_bias}, {experts}, "[E]", neighbour);
  if (spec.expert_scale) {
    check_floats({"expert_scale", *spec.expert_scale}, {experts}, "[E]", neighbour);
  }
}

void check_table(const Argument& table, const LayerSpec& spec, const Argument& neighbour) {
  table.has_rank(2, "[V, k]")
      .has_shape({table.tensor.shape[0], spec.routing.top_k}, "[V, k]")
      .has_dtype(kIdTypes)
      .is_on_device_of(neighbour)
      .has_rows();
  if (spec.selection_bias || spec.routing.num_groups > 1) {
    fail("expert_table: expected no {} beside it, as a table leaves nothing to rank",
         spec.selection_bias ? "selection_bias" : "groups");
  }
}

void check_has_data(const std::string& name, const Tensor& tensor) {
  Argument{name, tensor}.has_data();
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

void validate(const ExpertsSpec& spec) {
  check_experts(spec, "");
  check_finite("output_scale", spec.output_scale);
  if (spec.expert_map) check_map({"expert_map", *spec.expert_map}, spec);
}

void validate(const LayerSpec& spec) {
  validate(spec.routing);
  validate(spec.experts);
  if (spec.routing.num_experts != spec.experts.num_ids()) {
    fail("num_experts: expected {}, the {}{}, got {}", spec.experts.num_ids(),
         spec.experts.expert_map ? "entries of expert_map" : "experts in gate_up",
         spec.experts.identity_experts > 0 ? " and the identity_experts" : "",
         spec.routing.num_experts);
  }
  validate_beside_experts(spec);
}

void validate_beside_experts(const LayerSpec& spec) {
  const Argument gate_up{"gate_up", spec.experts.gate_up};
  check_router(spec, gate_up);
  if (spec.expert_table) check_table({"expert_table", *spec.expert_table}, spec, gate_up);
  if (spec.shared) check_shared(*spec.shared, spec.experts);
  if (spec.shared_gate) {
    if (!spec.shared) fail("shared_gate: expected a shared expert to go with it, got none");
    check_floats({"shared_gate", *spec.shared_gate}, {1, spec.experts.hidden_width()}, "[1, H]",
                 gate_up);
  }
}

void validate_has_data(const ExpertsSpec& spec) { for_each_tensor(spec, check_has_data); }
void validate_has_data(const LayerSpec& spec) { for_each_tensor(spec, check_has_data); }

}  // namespace moefuse
