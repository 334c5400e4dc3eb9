#include <fmt/core.h>

#include "cli/commands.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace moefuse::cli {
namespace {

std::string_view score_formula(Score score) {
  switch (score) {
    case Score::kSoftmax:
      return "softmax(logits)";
    case Score::kSigmoid:
      return "sigmoid(logits)";
    case Score::kSqrtSoftplus:
      return "sqrt(softplus(logits))";
  }
  return {};
}

std::string weight_formula(const Routing& routing) {
  std::string formula = "score";
  if (routing.normalize) {
    std::string sum = "sum of the chosen scores";
    if (routing.norm_min != 0) sum = fmt::format("max({}, {})", sum, routing.norm_min);
    if (routing.norm_eps != 0) sum += fmt::format(" + {}", routing.norm_eps);
    formula += fmt::format(" / ({})", sum);
  }
  if (routing.scale != 1) formula += fmt::format(" * {}", routing.scale);
  return formula;
}

std::string activation_formula(const Activation& activation) {
  std::string gate = "gate";
  std::string up = "up";
  if (activation.clamp) {
    if (!activation.clamp_after) gate = fmt::format("min(gate, {})", *activation.clamp);
    up = fmt::format("clip(up, -{0}, {0})", *activation.clamp);
  }
  const std::string factor = activation.alpha == 1 ? "" : fmt::format("{} * ", activation.alpha);
  std::string swish = fmt::format("{0} * sigmoid({1}{0})", gate, factor);
  if (activation.clamp && activation.clamp_after) {
    swish = fmt::format("min({}, {})", swish, *activation.clamp);
  }
  if (activation.up_bias != 0) up = fmt::format("({} + {})", up, activation.up_bias);
  return fmt::format("{} * {}", swish, up);
}

void explain_router(const LayerSpec& spec) {
  const Routing& routing = spec.routing;
  fmt::print("\nRouter, in float32\n");
  fmt::print("  logits = x @ router_weight.T{}\n", spec.logit_bias ? " + logit_bias" : "");
  fmt::print("  scores = {}\n", score_formula(routing.score));
  fmt::print("  Rank the experts by score{}.\n", spec.selection_bias ? " + selection_bias" : "");
  if (routing.top_groups < routing.num_groups) {
    fmt::print("  Of {} groups of experts, keep the {} whose best {} add up to the most.\n",
               routing.num_groups, routing.top_groups, routing.group_top);
  }
  fmt::print("  Take the best {}. The lower id wins a tie.\n", routing.top_k);
  fmt::print("  weight = {}\n", weight_formula(routing));
}

void explain_experts(std::string_view title, const ExpertsSpec& experts) {
  fmt::print("\n{}\n", title);
  fmt::print("  gate, up = x @ gate_up.T{}\n", experts.gate_up_bias ? " + gate_up_bias" : "");
  fmt::print("  h = {}\n", activation_formula(experts.activation));
  fmt::print("  y = h @ down.T{}\n", experts.down_bias ? " + down_bias" : "");
}

void print_tensor(std::string_view owner, std::string_view name,
                  const std::optional<Tensor>& tensor) {
  if (!tensor) return;
  fmt::print("  {:<22}{:<15}{:<20}{:>10.3f} MB\n", fmt::format("{}{}", owner, name),
             to_string(tensor->dtype), to_string(tensor->shape),
             static_cast<double>(tensor->num_bytes()) / 1e6);
}

void print_tensors(std::string_view owner, const ExpertsSpec& experts) {
  print_tensor(owner, "gate_up", experts.gate_up);
  print_tensor(owner, "gate_up_scale", experts.gate_up_scale);
  print_tensor(owner, "gate_up_bias", experts.gate_up_bias);
  print_tensor(owner, "down", experts.down);
  print_tensor(owner, "down_scale", experts.down_scale);
  print_tensor(owner, "down_bias", experts.down_bias);
}

void explain_formats(const LayerSpec& spec, Device device) {
  fmt::print("\nFormats\n");
  print_tensor("", "router_weight", spec.router_weight);
  print_tensor("", "logit_bias", spec.logit_bias);
  print_tensor("", "selection_bias", spec.selection_bias);
  print_tensors("", spec.experts);
  if (spec.shared) print_tensors("shared.", *spec.shared);
  if (spec.experts.gate_up_scale) {
    fmt::print("  Each scale multiplies a block of {0} x {0} weights.\n", kScaleBlock);
  }
  if (has_fp8_activations(spec.experts, device)) {
    fmt::print("  Here x and h are rounded to FP8, with a scale for each {} values of a token.\n",
               kScaleBlock);
  } else {
    fmt::print("  Here x and h are not quantised.\n");
  }
}

void explain_kernels(const LayerSpec& spec) {
  fmt::print("\nKernels\n  CPU: vectorised for {}\n", cpu::instruction_set());
  if (const auto objection = cuda::why_unsupported(spec)) {
    fmt::print("  Hopper GPU: none ({})\n", *objection);
    return;
  }
  fmt::print("  Hopper GPU, for bfloat16 hidden states:\n");
  for (const cuda::Program& program : cuda::programs(spec, DType::kBF16)) {
    fmt::print("    {}: {}\n", program.name, program.purpose);
  }
}

}  // namespace

void explain(const Model& model, const Placement& placement) {
  const LayerSpec& spec = model.shapes();
  print_heading(model, placement);
  explain_router(spec);
  explain_experts("Each chosen expert", spec.experts);
  if (spec.shared) explain_experts("The shared expert", *spec.shared);
  fmt::print("\nOutput\n  The sum of weight * y over the chosen experts{}.\n",
             spec.shared ? ", plus the shared expert's y" : "");
  explain_formats(spec, placement.device);
  explain_kernels(spec);
}

}  // namespace moefuse::cli
