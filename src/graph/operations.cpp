#include "graph/operations.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>

#include "core/fail.h"
#include "core/validate.h"
#include "cuda/launch/backend.h"
#include "layer/ops.h"
#include "moefuse/layer.h"

namespace moefuse::graph {
namespace {

constexpr std::string_view kHalvesApart =
    "gate_up: expected each expert's up rows right after its gate rows, got two separate tensors";

// Weights with scales, and any on a GPU, must be one tensor for both projections. Two tensors will
// do where they are the halves of one. Returns false where they are not.
bool join(const std::optional<Tensor>& gate, const std::optional<Tensor>& up,
          std::optional<Tensor>& both) {
  if (!gate && !up) return true;
  if (!gate || !up || gate->data == nullptr || gate->dtype != up->dtype ||
      gate->shape != up->shape || gate->strides != up->strides) {
    return false;
  }
  const std::ptrdiff_t bytes =
      static_cast<std::byte*>(up->data) - static_cast<std::byte*>(gate->data);
  const std::int64_t distance = bytes / size_of(gate->dtype);
  both = gate;
  both->shape[1] *= 2;
  // One row of block scales has no stride of its own.
  if (gate->rank() == 3 && gate->shape[1] == 1) both->strides[1] = distance;
  return bytes == gate->shape[1] * both->strides[1] * size_of(gate->dtype);
}

// Only `experts` is set for the experts alone.
std::optional<LayerSpec> spec_of(const Group& group) {
  std::optional<Tensor> gate_up = group.find("gate_up");
  LayerSpec spec;
  spec.router_weight = group.find("router_weight").value_or(Tensor{});
  spec.routing = group.routing;
  spec.selection_bias = group.find("selection_bias");
  spec.logit_bias = group.find("logit_bias");
  spec.experts.down = group.find("down").value();
  spec.experts.activation = group.activation;
  spec.experts.gate_up_scale = group.find("gate_up_scale");
  spec.experts.down_scale = group.find("down_scale");
  spec.experts.gate_up_bias = group.find("gate_up_bias");
  spec.experts.down_bias = group.find("down_bias");
  const bool is_joined =
      gate_up ||
      (join(group.find("gate"), group.find("up"), gate_up) &&
       join(group.find("gate_scale"), group.find("up_scale"), spec.experts.gate_up_scale) &&
       join(group.find("gate_bias"), group.find("up_bias"), spec.experts.gate_up_bias));
  if (is_joined) {
    spec.experts.gate_up = *gate_up;
    return spec;
  }
  const bool has_scales = group.find("gate_scale") || group.find("up_scale");
  if (has_scales || spec.experts.down.device.kind != DeviceKind::kCpu) return std::nullopt;
  spec.experts.gate_up = group.find("gate").value();
  spec.experts.gate_up_bias = group.find("gate_bias");
  spec.experts.up = group.find("up");
  spec.experts.up_bias = group.find("up_bias");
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
  std::optional<LayerSpec> spec = spec_of(group);
  if (!spec) return std::string(kHalvesApart);
  const Tensor x = without_tokens(group, "x");
  const Tensor out = without_tokens(group, "out");
  if (group.pattern == Pattern::kLayer) {
    if (host_converts) convert_bias(spec->selection_bias);
    validate(*spec);
    validate_layer_call(*spec, x, out);
  } else {
    validate(spec->experts);
    validate_experts_call(spec->experts, x,
                          {without_tokens(group, "ids"), without_tokens(group, "weights")}, out);
  }
  return x.device.kind == DeviceKind::kCuda ? cuda::why_unsupported(*spec) : std::nullopt;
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
  const std::optional<LayerSpec> spec = spec_of(group);
  if (!spec) fail("{}", kHalvesApart);
  if (group.pattern == Pattern::kLayer) {
    return [layer = Layer(*spec), x = view("x"), out](Stream stream) { layer(x, out, stream); };
  }
  return [experts = Experts(spec->experts), x = view("x"),
          choice = Choice{view("ids"), view("weights")},
          out](Stream stream) { experts(x, choice, out, stream); };
}

}  // namespace moefuse::graph
