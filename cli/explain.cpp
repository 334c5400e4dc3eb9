#include <fmt/core.h>

#include "cli/commands.h"
#include "core/parts.h"
#include "cpu/backend.h"
#include "cuda/launch/backend.h"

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

std::string swiglu_formula(const Activation& activation) {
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

std::string capped(std::string_view value, std::optional<float> cap) {
  return cap ? fmt::format("{1} * tanh({0} / {1})", value, *cap) : std::string(value);
}

std::string activation_formula(const Activation& activation) {
  switch (activation.kind) {
    case ActivationKind::kSwiGlu:
      return swiglu_formula(activation);
    case ActivationKind::kGeGlu:
      return "gelu(gate) * up";
    case ActivationKind::kGeGluTanh:
      return "gelu_tanh(gate) * up";
    case ActivationKind::kRelu2:
      return "max(up, 0)^2";
    case ActivationKind::kSitu:
      return fmt::format("{} * sigmoid(gate) * {}", capped("gate", activation.gate_cap),
                         capped("up", activation.up_cap));
  }
  return {};
}

void explain_ranking(const LayerSpec& spec) {
  const Routing& routing = spec.routing;
  fmt::print("  Rank the experts by score{}.\n", spec.selection_bias ? " + selection_bias" : "");
  if (spec.selection_bias && spec.selection_bias->rank() == 2) {
    fmt::print(
        "  Each token has the row of selection_bias that bias_rows names, or else the first.\n");
  }
  if (routing.top_groups < routing.num_groups) {
    fmt::print("  Of {} groups of experts, keep the {} whose best {} add up to the most.\n",
               routing.num_groups, routing.top_groups, routing.group_top);
  }
  fmt::print("  Take the best {}. The lower id wins a tie.\n", routing.top_k);
}

void explain_router(const LayerSpec& spec) {
  fmt::print("\nRouter, in float32\n");
  fmt::print("  logits = {} @ router_weight.T{}\n",
             spec.needs_router_input() ? "router_input" : "x",
             spec.logit_bias ? " + logit_bias" : "");
  fmt::print("  scores = {}\n", score_formula(spec.routing.score));
  if (spec.expert_table) {
    fmt::print("  Take the {} experts in the token id's row of expert_table.\n",
               spec.routing.top_k);
  } else {
    explain_ranking(spec);
  }
  fmt::print("  weight = {}{}\n", weight_formula(spec.routing),
             spec.expert_scale ? " * expert_scale" : "");
}

void explain_experts(std::string_view title, const ExpertsSpec& experts) {
  const std::string_view input = experts.weight_on_input ? "(weight * x)" : "x";
  fmt::print("\n{}\n", title);
  fmt::print("  {} = {} @ gate_up.T{}{}\n", experts.activation.has_gate() ? "gate, up" : "up",
             input, experts.gate_up_bias ? " + gate_up_bias" : "",
             experts.interleaved ? ", in alternate columns" : "");
  fmt::print("  h = {}\n", activation_formula(experts.activation));
  fmt::print("  y = h @ down.T{}\n", experts.down_bias ? " + down_bias" : "");
  if (experts.identity_experts > 0) {
    fmt::print("  The {} experts from id {} on have y = {}.\n", experts.identity_experts,
               experts.num_experts(), input);
  }
}

void explain_output(const LayerSpec& spec) {
  fmt::print("\nOutput\n  The sum of {} over the chosen experts{}.\n",
             spec.experts.weight_on_input ? "y" : "weight * y",
             spec.shared ? ", plus the shared expert's y" : "");
  if (spec.shared_gate) fmt::print("  The shared expert's weight is sigmoid(x @ shared_gate.T).\n");
}

void print_tensor(std::string_view owner, std::string_view name,
                  const std::optional<Tensor>& tensor) {
  if (!tensor) return;
  fmt::print("  {:<22}{:<18}{:<20}{:>10.3f} MB\n", fmt::format("{}{}", owner, name),
             to_string(tensor->dtype), to_string(tensor->shape),
             static_cast<double>(tensor->num_bytes()) / 1e6);
}

void print_tensors(std::string_view owner, const ExpertsSpec& experts) {
  for (const Projection& projection : stored_projections(experts)) {
    const std::string name(projection.name);
    print_tensor(owner, name, projection.weights);
    print_tensor(owner, name + "_scale", projection.scales);
    print_tensor(owner, name + "_zero_point", projection.zero_points);
    print_tensor(owner, name + "_global_scale", projection.global_scale);
    print_tensor(owner, name + "_bias", projection.bias);
  }
}

void print_blocks(std::string_view owner, const ExpertsSpec& experts) {
  for (const Projection& projection : stored_projections(experts)) {
    if (!projection.block) continue;
    fmt::print("  Each of {}{}_scale multiplies a block of {} x {} weights.\n", owner,
               projection.name, projection.block->rows, projection.block->columns);
  }
}

void print_padding(std::string_view owner, const ExpertsSpec& experts, std::int64_t stored_width) {
  if (stored_width == 0 || stored_width == experts.expert_width()) return;
  fmt::print("  The {} width is padded from {} to {} with weights of zero.\n", owner, stored_width,
             experts.expert_width());
}

std::string in_words(const checkpoint::Recipe& recipe) {
  if (recipe.type.empty()) return "does not quantise them";
  if (recipe.is_static) {
    return fmt::format("rounds them to {} with static scales, which are not used here",
                       recipe.type);
  }
  return fmt::format("rounds them to {}, with a {} for each {}", recipe.type,
                     recipe.has_powers_of_two ? "power of two" : "scale",
                     recipe.group == 0 ? "token" : fmt::format("{} values", recipe.group));
}

void print_recipe(std::string_view owner, const std::optional<checkpoint::Recipe>& recipe,
                  bool has_fp8) {
  const checkpoint::Recipe ours =
      has_fp8 ? checkpoint::Recipe{.type = "FP8", .group = kScaleBlock} : checkpoint::Recipe{};
  if (!recipe || *recipe == ours) return;
  fmt::print("  The checkpoint's recipe{} differs: it {}.\n", owner, in_words(*recipe));
}

void explain_formats(const checkpoint::LayerInfo& info, Device device) {
  const LayerSpec& spec = info.shapes;
  fmt::print("\nFormats\n");
  print_tensor("", "router_weight", spec.router_weight);
  print_tensor("", "logit_bias", spec.logit_bias);
  print_tensor("", "selection_bias", spec.selection_bias);
  print_tensor("", "expert_scale", spec.expert_scale);
  print_tensor("", "expert_table", spec.expert_table);
  print_tensors("", spec.experts);
  if (spec.shared) print_tensors("shared.", *spec.shared);
  print_tensor("", "shared_gate", spec.shared_gate);
  print_blocks("", spec.experts);
  if (spec.shared) print_blocks("shared.", *spec.shared);
  print_padding("experts'", spec.experts, info.expert_width);
  if (spec.shared) print_padding("shared expert's", *spec.shared, info.shared_width);
  const bool has_fp8 = cuda::has_fp8_activations(spec.experts, device);
  if (has_fp8) {
    fmt::print("  Here x and h are rounded to FP8, with a scale for each {} values of a token.\n",
               kScaleBlock);
  } else {
    fmt::print("  Here x and h are not quantised.\n");
  }
  print_recipe("", info.recipes.routed, has_fp8);
  if (!spec.shared) return;
  const bool shared_has_fp8 = cuda::has_fp8_activations(*spec.shared, device);
  if (shared_has_fp8 != has_fp8) {
    fmt::print("  For the shared expert they are {}.\n",
               shared_has_fp8 ? "rounded to FP8" : "not quantised");
  }
  if (shared_has_fp8 != has_fp8 || info.recipes.shared != info.recipes.routed) {
    print_recipe(" for the shared expert", info.recipes.shared, shared_has_fp8);
  }
}

void explain_kernels(const LayerSpec& spec, Device device) {
  fmt::print("\nKernels\n  CPU: vectorised for {}\n", cpu::instruction_set());
  if (const auto objection = cuda::why_unsupported(spec)) {
    fmt::print("  GPU: none ({})\n", *objection);
    return;
  }
  const auto list = [&](const cuda::Target& target, const std::string& title) {
    fmt::print("  {}, for bfloat16 hidden states:\n", target.is_hopper() ? "Hopper GPU" : title);
    for (const cuda::Program& program : cuda::programs(spec, DType::kBF16, target)) {
      fmt::print("    {}: {}\n", program.name, program.purpose);
    }
  };
  const std::optional<cuda::Target> chosen =
      device.kind == DeviceKind::kCuda ? cuda::target_of(device.index) : cuda::forced_target();
  list(chosen.value_or(cuda::kHopper), chosen ? chosen->name() + " GPU" : "");
  if (!chosen) list(cuda::target_named("sm_80", ""), "Other GPUs from Ampere on");
}

}  // namespace

void explain(const Model& model, const Placement& placement) {
  const LayerSpec& spec = model.shapes();
  print_heading(model, placement);
  explain_router(spec);
  explain_experts("Each chosen expert", spec.experts);
  if (spec.shared) explain_experts("The shared expert", *spec.shared);
  explain_output(spec);
  explain_formats(model.info(), placement.device);
  explain_kernels(spec, placement.device);
}

}  // namespace moefuse::cli
