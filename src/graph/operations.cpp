#include "graph/operations.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/fail.h"
#include "core/fields.h"
#include "core/validate.h"
#include "cuda/launch/backend.h"
#include "layer/ops.h"
#include "moefuse/layer.h"

namespace moefuse::graph {
namespace {

// A group's roles are named as the spec's fields are, but that a gate of its own stands for
// gate_up.
LayerSpec spec_of(const Group& group) {
  LayerSpec spec{.routing = group.routing, .experts = {.activation = group.activation}};
  const auto fill = [&]<typename Field>(std::string_view name, Field& field) {
    if constexpr (std::is_same_v<Field, Tensor> || std::is_same_v<Field, std::optional<Tensor>>) {
      std::optional<Tensor> found = group.find(name);
      if (!found && name.starts_with("gate_up")) found = group.find(std::string(name).erase(4, 3));
      if (found) field = *found;
    }
  };
  visit_fields(spec, fill);
  visit_fields(spec.experts, fill);
  return spec;
}

// The checks of a call look at addresses too, which are the business of the legality rules. So
// they get the same views with no tokens.
Tensor without_tokens(const Group& group, std::string_view role) {
  Tensor view = group.find(role).value();
  view.shape[0] = 0;
  return view;
}

void convert_bias(std::optional<Tensor>& bias) {
  if (bias && (bias->dtype == DType::kF16 || bias->dtype == DType::kBF16)) {
    bias = Tensor::view(nullptr, DType::kF32, bias->shape, bias->device);
  }
}

void check_routing(const Group& group, bool host_converts) {
  Choice choice{without_tokens(group, "ids"), without_tokens(group, "weights")};
  std::optional<Tensor> bias = group.find("selection_bias");
  if (host_converts) {
    choice = {Tensor::view(nullptr, DType::kI32, choice.ids.shape, choice.ids.device),
              Tensor::view(nullptr, DType::kF32, choice.ids.shape, choice.weights.device)};
    convert_bias(bias);
  }
  validate_route_call(without_tokens(group, "logits"), group.routing, std::nullopt, choice);
  if (bias && (bias->dtype != DType::kF32 || bias->device != choice.ids.device)) {
    fail("selection_bias: expected float32 on {}, got {} on {}", to_string(choice.ids.device),
         to_string(bias->dtype), to_string(bias->device));
  }
}

std::optional<std::string> check_experts(const Group& group, bool host_converts) {
  LayerSpec spec = spec_of(group);
  const Tensor x = without_tokens(group, "x");
  const Tensor out = without_tokens(group, "out");
  if (group.pattern == Pattern::kLayer) {
    if (host_converts) convert_bias(spec.selection_bias);
    validate(spec);
    validate_layer_call(spec, x, out);
  } else {
    validate(spec.experts);
    validate_experts_call(spec.experts, x,
                          {without_tokens(group, "ids"), without_tokens(group, "weights")}, out);
  }
  return x.device.kind == DeviceKind::kCuda ? cuda::why_unsupported(spec) : std::nullopt;
}

}  // namespace

std::optional<Tensor> Group::find(std::string_view role) const {
  for (const std::vector<Operand>* operands : {&inputs, &outputs}) {
    const auto found = std::ranges::find(*operands, role, &Operand::role);
    if (found != operands->end()) return found->view;
  }
  return std::nullopt;
}

std::optional<std::string> why_unsupported(const Group& group, bool host_converts) {
  const auto view = [&](std::string_view role) { return without_tokens(group, role); };
  try {
    if (group.pattern == Pattern::kRouting) {
      check_routing(group, host_converts);
    } else if (group.pattern == Pattern::kActivation) {
      validate_activate_call(view("gate"), view("up"), group.activation, view("out"));
    } else if (group.pattern == Pattern::kReduce) {
      validate_reduce_call(view("values"), view("weights"), view("out"));
    } else {
      return check_experts(group, host_converts);
    }
  } catch (const ArgumentError& error) {
    return error.what();
  }
  return std::nullopt;
}

std::function<void(Stream)> make_operation(const Group& group) {
  const auto view = [&](std::string_view role) { return group.find(role).value(); };
  if (group.pattern == Pattern::kRouting) {
    return [logits = view("logits"), routing = group.routing, bias = group.find("selection_bias"),
            choice = Choice{view("ids"), view("weights")}](Stream stream) {
      route(logits, routing, bias, choice, stream);
    };
  }
  const Tensor out = view("out");
  if (group.pattern == Pattern::kActivation) {
    return [gate = view("gate"), up = view("up"), activation = group.activation,
            out](Stream stream) { activate(gate, up, activation, out, stream); };
  }
  if (group.pattern == Pattern::kReduce) {
    return [values = view("values"), weights = view("weights"), out](Stream stream) {
      reduce(values, weights, out, stream);
    };
  }
  const LayerSpec spec = spec_of(group);
  if (group.pattern == Pattern::kLayer) {
    return [layer = Layer(spec), x = view("x"), out](Stream stream) { layer(x, out, stream); };
  }
  return [experts = Experts(spec.experts), x = view("x"),
          choice = Choice{view("ids"), view("weights")},
          out](Stream stream) { experts(x, choice, out, stream); };
}

}  // namespace moefuse::graph
