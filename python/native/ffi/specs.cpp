#include "ffi/specs.h"

#include <fmt/core.h>

#include "core/argument.h"
#include "core/fail.h"

// A braced list is evaluated from left to right, which is the order in which these read.
namespace moefuse::python {
namespace {

std::optional<DType> read_format(Arguments& arguments) {
  const std::optional<std::string_view> name = arguments.optional(&Arguments::text, "format");
  if (!name) return std::nullopt;
  if (name == "mxfp4") return DType::kF4E2M1x2;
  if (name == "int4") return DType::kI4x2;
  fail("format: expected mxfp4, int4 or None, got '{}'", *name);
}

}  // namespace

Routing read_routing(Arguments& arguments) {
  return {.num_experts = arguments.integer("num_experts"),
          .top_k = arguments.integer("top_k"),
          .score = parse_score(arguments.text("score")),
          .normalize = arguments.boolean("normalize"),
          .norm_min = arguments.real("norm_min"),
          .norm_eps = arguments.real("norm_eps"),
          .scale = arguments.real("scale"),
          .num_groups = arguments.integer("num_groups"),
          .top_groups = arguments.integer("top_groups"),
          .group_top = arguments.integer("group_top")};
}

Activation read_activation(Arguments& arguments) {
  return {.kind = Activation::named(arguments.text("activation")).kind,
          .alpha = arguments.real("alpha"),
          .up_bias = arguments.real("up_bias"),
          .clamp = arguments.optional(&Arguments::real, "clamp"),
          .clamp_after = arguments.boolean("clamp_after"),
          .gate_cap = arguments.optional(&Arguments::real, "gate_cap"),
          .up_cap = arguments.optional(&Arguments::real, "up_cap")};
}

ExpertsSpec read_experts(Arguments& arguments) {
  const std::optional<DType> packed = read_format(arguments);
  const auto weights = [&](std::string_view name) {
    return packed ? arguments.packed_weight(name, *packed) : arguments.weight(name);
  };
  return {.gate_up = weights("gate_up"),
          .down = weights("down"),
          .activation = read_activation(arguments),
          .gate_up_scale = arguments.optional(&Arguments::scales, "gate_up_scale"),
          .down_scale = arguments.optional(&Arguments::scales, "down_scale"),
          .gate_up_bias = arguments.optional(&Arguments::weight, "gate_up_bias"),
          .down_bias = arguments.optional(&Arguments::weight, "down_bias"),
          .precise = arguments.boolean("precise"),
          .interleaved = arguments.boolean("interleaved"),
          .weight_on_input = arguments.boolean("weight_on_input"),
          .identity_experts = arguments.integer("identity_experts"),
          .up = arguments.skip_none() ? std::nullopt : std::optional(weights("up")),
          .up_bias = arguments.optional(&Arguments::weight, "up_bias"),
          .up_scale = arguments.optional(&Arguments::scales, "up_scale"),
          .expert_map = arguments.optional(&Arguments::weight, "expert_map"),
          .output_scale = arguments.real("output_scale")};
}

LayerSpec read_layer(Arguments& arguments) {
  LayerSpec spec{
      .router_weight = arguments.optional(&Arguments::weight, "router_weight").value_or(Tensor{}),
      .routing = read_routing(arguments),
      .experts = read_experts(arguments),
      .selection_bias = arguments.optional(&Arguments::weight, "selection_bias"),
      .logit_bias = arguments.optional(&Arguments::weight, "logit_bias")};
  if (arguments.boolean("shared")) spec.shared = read_experts(arguments);
  spec.shared_gate = arguments.optional(&Arguments::weight, "shared_gate");
  spec.expert_scale = arguments.optional(&Arguments::weight, "expert_scale");
  spec.expert_table = arguments.optional(&Arguments::weight, "expert_table");
  spec.router_has_own_input = arguments.boolean("router_has_own_input");
  return spec;
}

DType read_input_dtype(Arguments& arguments) {
  const std::string_view name = arguments.text("dtype");
  for (const DType dtype : kFloatTypes) {
    if (name == to_string(dtype)) return dtype;
  }
  fail("dtype: expected float32, float16 or bfloat16, got '{}'", name);
}

std::string routing_json(const Routing& routing) {
  return fmt::format(R"([{}, {}, "{}", {}, {}, {}, {}, {}, {}, {}])", routing.num_experts,
                     routing.top_k, to_string(routing.score), routing.normalize, routing.norm_min,
                     routing.norm_eps, routing.scale, routing.num_groups, routing.top_groups,
                     routing.group_top);
}

}  // namespace moefuse::python
