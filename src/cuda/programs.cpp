#include "cuda/programs.h"

#include <fmt/core.h>

#include "core/fail.h"

namespace moefuse::cuda {
namespace {

// Hexadecimal, which is exact.
std::string literal(float value) { return fmt::format("{:a}F", value); }

std::string literal(Element element) {
  return fmt::format("Element{{{}}}", static_cast<int>(element));
}

std::string literal(const BankConfig& bank) {
  const math::ActivationParams& activation = bank.activation;
  return fmt::format(
      "{{.width = {}, .activation = {{.alpha = {}, .up_bias = {}, .has_clamp = {}, .clamp = {}, "
      ".clamp_after = {}}}}}",
      bank.width, literal(activation.alpha), literal(activation.up_bias), activation.has_clamp,
      literal(activation.clamp), activation.clamp_after);
}

std::string definition(const RoutingConfig& routing) {
  return fmt::format(
      "constexpr RoutingConfig kRouting = {{.num_experts = {}, .top_k = {}, .from_logits = {}, "
      ".logits = {}, .score = ScoreKind{{{}}}, .has_selection_bias = {}, .normalize = {}, "
      ".norm_min = {}, .norm_eps = {}, .scale = {}, .num_groups = {}, .top_groups = {}, "
      ".group_top = {}}};\n",
      routing.num_experts, routing.top_k, routing.from_logits, literal(routing.logits),
      static_cast<int>(routing.score), routing.has_selection_bias, routing.normalize,
      literal(routing.norm_min), literal(routing.norm_eps), literal(routing.scale),
      routing.num_groups, routing.top_groups, routing.group_top);
}

std::string definition(const InputConfig& input) {
  return fmt::format(
      "constexpr InputConfig kInput = {{.hidden = {}, .num_logits = {}, .x = {}, "
      ".router_weight = {}, .aligned = {}}};\n",
      input.hidden, input.num_logits, literal(input.x), literal(input.router_weight),
      input.aligned);
}

std::string definition(const ExpertsConfig& experts) {
  return fmt::format(
      "constexpr ExpertsConfig kExperts = {{.hidden = {}, .routed = {}, .shared = {}, "
      ".has_bias = {}}};\n",
      experts.hidden, literal(experts.routed), literal(experts.shared), experts.has_bias);
}

std::string source(std::string_view definitions, std::string_view header) {
  return fmt::format(
      "#include \"cuda/kernels/params.h\"\n"
      "namespace moefuse::cuda {{\n{}}}\n"
      "#include \"cuda/kernels/{}\"\n",
      definitions, header);
}

ScoreKind score_kind(Score score) {
  if (score == Score::kSigmoid) return ScoreKind::kSigmoid;
  return score == Score::kSqrtSoftplus ? ScoreKind::kSqrtSoftplus : ScoreKind::kSoftmax;
}

BankConfig bank_config(const ExpertsSpec& experts) {
  const Activation& activation = experts.activation;
  return {.width = experts.expert_width(),
          .activation = {.alpha = activation.alpha,
                         .up_bias = activation.up_bias,
                         .has_clamp = activation.clamp.has_value(),
                         .clamp = activation.clamp.value_or(0.0F),
                         .clamp_after = activation.clamp_after}};
}

bool has_bias(const ExpertsSpec& experts) { return experts.gate_up_bias || experts.down_bias; }

}  // namespace

Element element_of(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return Element::kF32;
    case DType::kF16:
      return Element::kF16;
    case DType::kBF16:
      return Element::kBF16;
    case DType::kI32:
      return Element::kI32;
    case DType::kI64:
      return Element::kI64;
    default:
      fail("dtype: expected one that needs no scales, got {}", to_string(dtype));
  }
}

RoutingConfig routing_config(const Routing& routing, DType logits, bool has_selection_bias) {
  return {.num_experts = routing.num_experts,
          .top_k = routing.top_k,
          .from_logits = true,
          .logits = element_of(logits),
          .score = score_kind(routing.score),
          .has_selection_bias = has_selection_bias,
          .normalize = routing.normalize,
          .norm_min = routing.norm_min,
          .norm_eps = routing.norm_eps,
          .scale = routing.scale,
          .num_groups = routing.num_groups,
          .top_groups = routing.top_groups,
          .group_top = routing.group_top};
}

RoutingConfig given_routing_config(int num_experts, int top_k) {
  RoutingConfig config =
      routing_config({.num_experts = num_experts, .top_k = top_k}, DType::kF32, false);
  config.from_logits = false;
  return config;
}

ExpertsConfig experts_config(const ExpertsSpec& routed, const std::optional<ExpertsSpec>& shared) {
  return {.hidden = routed.hidden_width(),
          .routed = bank_config(routed),
          .shared = shared ? bank_config(*shared) : BankConfig{},
          .has_bias = has_bias(routed) || (shared && has_bias(*shared))};
}

Program prepare_program(const InputConfig& input) {
  return {.name = "prepare",
          .purpose = "router GEMM in four tilings, and x quantised to FP8",
          .source = source(definition(input), "prepare_kernels.cuh")};
}

Program route_program(const RoutingConfig& routing) {
  return {.name = "route",
          .purpose = "top-k, for when the router runs alone",
          .source = source(definition(routing), "route_kernel.cuh")};
}

Program experts_program(const RoutingConfig& routing, const ExpertsConfig& experts) {
  return {.name = "experts",
          .purpose =
              "top-k, gather, gate/up, activation, down and combine: persistent, on TMA and wgmma",
          .source = source(definition(routing) + definition(experts), "experts_kernel.cuh")};
}

}  // namespace moefuse::cuda
