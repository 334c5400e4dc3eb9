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
std::string literal(DType value) { return enumerator("DType", value); }
std::string literal(Logits value) { return enumerator("Logits", value); }
std::string literal(Score value) { return enumerator("Score", value); }
std::string literal(RowForm value) { return enumerator("RowForm", value); }
std::string literal(WeightLayout value) { return enumerator("WeightLayout", value); }
std::string literal(ActivationKind value) { return enumerator("ActivationKind", value); }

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

std::string literal(const ExpertsConfig& config) {
  const auto& [hidden, experts, first_identity, routed, shared, bias, map, scale, peers] = config;
  return braced(hidden, experts, first_identity, routed, shared, bias, map, scale, peers);
}

std::string literal(const Routing& routing) {
  const auto& [experts, k, score, normalize, min, eps, scale, groups, top_groups, group_top] =
      routing;
  return braced(experts, k, score, normalize, min, eps, scale, groups, top_groups, group_top);
}

std::string literal(const InputConfig& config) {
  const auto& [x, width, input, weight, has_bias, bias, gate, gate_width, aligned] = config;
  return braced(x, width, input, weight, has_bias, bias, gate, gate_width, aligned);
}

template <typename... Fields>
std::string braced(const Fields&... fields) {
  return fmt::format("{{{}}}", fmt::join({literal(fields)...}, ", "));
}

std::string preamble(const RouterConfig& config, const Target& target, std::string_view more = "") {
  const RoutingConfig& routing = config.routing;
  return fmt::format(
      "#include \"cuda/kernels/params/config.h\"\n"
      "namespace moefuse::cuda {{\n"
      "constexpr int kSharedBytes = {};\n"
      "constexpr InputConfig kInput = {};\n"
      "constexpr RoutingConfig kRouting = {};\n{}}}\n",
      target.shared_bytes, literal(config.input),
      braced(Routing(routing), routing.logits, routing.has_selection_bias), more);
}

std::string include(std::string_view folder, std::string_view file) {
  return fmt::format("#include \"cuda/kernels/{}/{}\"\n", folder, file);
}

}  // namespace

Program layer_program(const KernelConfig& config, const Target& target) {
  std::string more =
      fmt::format("constexpr ExpertsConfig kExperts = {};\n", literal(config.experts));
  if (config.experts.shared.width == 0) more += "#define MOEFUSE_BANKS 1\n";
  if (config.patience > 0) more += fmt::format("#define MOEFUSE_PATIENCE {}\n", config.patience);
  return {"layer", "router, experts and combine in one launch: persistent, on TMA and wgmma",
          preamble(config, target, more) + include(target.generation, "layer_kernel.cuh"),
          target.architecture};
}

Program route_program(const RouterConfig& config, const Target& target) {
  std::string source = preamble(config, target, "#define MOEFUSE_BANKS 1\n");
  if (config.input.has_router()) source += include(target.generation, "router_kernel.cuh");
  return {"route", "logits and top-k, for when the router runs alone",
          source + include("ops", "route.cuh"), target.architecture};
}

Program ops_program(const Target& target) {
  return {"ops", "a layer's small operations on their own", include("ops", "elementwise.cuh"),
          target.architecture};
}

}  // namespace moefuse::cuda
