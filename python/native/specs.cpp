#include "specs.h"

// A braced list is evaluated from left to right, which is the order in which these read.
namespace moefuse::python {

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
          .clamp_after = arguments.boolean("clamp_after")};
}

ExpertsSpec read_experts(Arguments& arguments) {
  return {.gate_up = arguments.weight("gate_up"),
          .down = arguments.weight("down"),
          .activation = read_activation(arguments),
          .gate_up_scale = arguments.optional(&Arguments::weight, "gate_up_scale"),
          .down_scale = arguments.optional(&Arguments::weight, "down_scale"),
          .gate_up_bias = arguments.optional(&Arguments::weight, "gate_up_bias"),
          .down_bias = arguments.optional(&Arguments::weight, "down_bias"),
          .precise = arguments.boolean("precise")};
}

LayerSpec read_layer(Arguments& arguments) {
  LayerSpec spec{.router_weight = arguments.weight("router_weight"),
                 .routing = read_routing(arguments),
                 .experts = read_experts(arguments),
                 .selection_bias = arguments.optional(&Arguments::weight, "selection_bias"),
                 .logit_bias = arguments.optional(&Arguments::weight, "logit_bias")};
  if (!arguments.skip_none()) spec.shared = read_experts(arguments);
  return spec;
}

}  // namespace moefuse::python
