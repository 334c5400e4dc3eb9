#include "cuda/launch/programs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace moefuse::cuda {
namespace {

// Hexadecimal, which is exact.
std::string literal(float value) { return fmt::format("{:a}F", value); }
std::string literal(int value) { return fmt::format("{}", value); }
std::string literal(bool value) { return fmt::format("{}", value); }

template <typename Enum>
std::string enumerator(std::string_view type, Enum value) {
  return fmt::format("{}{{{}}}", type, static_cast<int>(value));
}
std::string literal(Element value) { return enumerator("Element", value); }
std::string literal(Logits value) { return enumerator("Logits", value); }
std::string literal(ScoreKind value) { return enumerator("ScoreKind", value); }
std::string literal(RowForm value) { return enumerator("RowForm", value); }
std::string literal(WeightLayout value) { return enumerator("WeightLayout", value); }
std::string literal(Formula value) { return enumerator("Formula", value); }

template <typename... Fields>
std::string braced(const Fields&... fields);

// Each binds all of a struct's fields, so none can be added and left out of the text.
std::string literal(const math::ActivationParams& params) {
  const auto& [alpha, up_bias, has_clamp, clamp, clamp_after] = params;
  return braced(alpha, up_bias, has_clamp, clamp, clamp_after);
}

std::string literal(const ActivationConfig& config) {
  const auto& [formula, swiglu, gate_cap, up_cap] = config;
  return braced(formula, swiglu, gate_cap, up_cap);
}

std::string literal(const ProjectionConfig& config) {
  const auto& [layout, scale, scales_whole_rows] = config;
  return braced(layout, scale, scales_whole_rows);
}

std::string literal(const BankKind& kind) {
  const auto& [weights, rows, gate_up, down, activation, weight_on_input] = kind;
  return braced(weights, rows, gate_up, down, activation, weight_on_input);
}

std::string literal(const BankConfig& config) {
  const auto& [width, kind] = config;
  return braced(width, kind);
}

std::string literal(const PeersConfig& config) {
  const auto& [ranks, max_tokens] = config;
  return braced(ranks, max_tokens);
}

std::string definition(const ExpertsConfig& config) {
  const auto& [hidden, num_experts, first_identity, routed, shared, has_bias, has_shared_gate,
               has_expert_map, output_scale, peers] = config;
  return fmt::format("constexpr ExpertsConfig kExperts = {};\n",
                     braced(hidden, num_experts, first_identity, routed, shared, has_bias,
                            has_shared_gate, has_expert_map, output_scale, peers));
}

std::string definition(const RoutingConfig& config) {
  const auto& [num_experts, top_k, logits, score, has_selection_bias, normalize, norm_min, norm_eps,
               scale, num_groups, top_groups, group_top] = config;
  return fmt::format("constexpr RoutingConfig kRouting = {};\n",
                     braced(num_experts, top_k, logits, score, has_selection_bias, normalize,
                            norm_min, norm_eps, scale, num_groups, top_groups, group_top));
}

std::string definition(const InputConfig& config) {
  const auto& [x, router_width, router_input, router_weight, has_logit_bias, logit_bias,
               shared_gate, aligned] = config;
  return fmt::format("constexpr InputConfig kInput = {};\n",
                     braced(x, router_width, router_input, router_weight, has_logit_bias,
                            logit_bias, shared_gate, aligned));
}

template <typename... Fields>
std::string braced(const Fields&... fields) {
  return fmt::format("{{{}}}", fmt::join({literal(fields)...}, ", "));
}

std::string source(std::string_view definitions, std::string_view header) {
  return fmt::format(
      "#include \"cuda/kernels/params/config.h\"\n"
      "namespace moefuse::cuda {{\n{}}}\n"
      "#include \"cuda/kernels/{}\"\n",
      definitions, header);
}

}  // namespace

Program layer_program(const InputConfig& input, const RoutingConfig& routing,
                      const ExpertsConfig& experts, int patience) {
  std::string definitions = definition(input) + definition(routing) + definition(experts);
  if (experts.shared.width == 0) definitions += "#define MOEFUSE_BANKS 1\n";
  if (patience > 0) definitions += fmt::format("#define MOEFUSE_PATIENCE {}\n", patience);
  return {.name = "layer",
          .purpose = "router, experts and combine in one launch: persistent, on TMA and wgmma",
          .source = source(definitions, "sm90/layer_kernel.cuh")};
}

Program route_program(const RoutingConfig& routing) {
  return {.name = "route",
          .purpose = "top-k, for when the router runs alone",
          .source = source(definition(routing), "ops/route.cuh")};
}

}  // namespace moefuse::cuda
