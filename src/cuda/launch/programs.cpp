// From compile-time parameters to the source text of kernels. Only numbers ever reach that text.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cuda/launch/configs.h"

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

// It binds all of a struct's fields, so none can be added and left out of the text.
#define MOEFUSE_LITERAL(Struct, ...)         \
  std::string literal(const Struct& whole) { \
    const auto& [__VA_ARGS__] = whole;       \
    return braced(__VA_ARGS__);              \
  }

MOEFUSE_LITERAL(math::ActivationParams, alpha, up_bias, has_clamp, clamp, clamp_after)
MOEFUSE_LITERAL(ActivationConfig, formula, swiglu, gate_cap, up_cap)
MOEFUSE_LITERAL(ProjectionConfig, layout, scale, scales_whole_rows, scales_each_row)
MOEFUSE_LITERAL(BankKind, weights, rows, gate_up, down, activation, weight_on_input, zero_points)
MOEFUSE_LITERAL(BankConfig, width, kind)
MOEFUSE_LITERAL(PeersConfig, ranks, max_tokens)
MOEFUSE_LITERAL(ExpertsConfig, hidden, experts, identity, routed, shared, bias, map, scale, peers)
MOEFUSE_LITERAL(Routing, experts, k, score, normalize, min, eps, scale, groups, kept, group_top)
MOEFUSE_LITERAL(InputConfig, x, width, input, weight, has_bias, bias, gate, gate_width, aligned)

template <typename... Fields>
std::string braced(const Fields&... fields) {
  return fmt::format("{{{}}}", fmt::join({literal(fields)...}, ", "));
}

std::string preamble(const RoutingConfig& routing, std::string_view more) {
  return fmt::format(
      "#include \"cuda/kernels/params/config.h\"\n"
      "namespace moefuse::cuda {{\n"
      "constexpr RoutingConfig kRouting = {};\n{}}}\n",
      braced(static_cast<const Routing&>(routing), routing.logits, routing.has_selection_bias),
      more);
}

std::string preamble(const RouterConfig& config, const Target& target, std::string_view more) {
  return preamble(config.routing, fmt::format("constexpr int kSharedBytes = {};\n"
                                              "constexpr InputConfig kInput = {};\n{}",
                                              target.shared_bytes, literal(config.input), more));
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
  return {"layer",
          fmt::format("router, experts and combine in one launch: persistent, on {}",
                      target.is_hopper() ? "TMA and wgmma" : "cp.async and mma"),
          preamble(config, target, more) + include(target.generation(), "layer_kernel.cuh"),
          target.architecture()};
}

Program route_program(const RouterConfig& config, const Target& target) {
  std::string source = preamble(config, target, "#define MOEFUSE_BANKS 1\n");
  if (config.input.has_router()) source += include(target.generation(), "router_kernel.cuh");
  return {"route", "logits and top-k, for when the router runs alone",
          source + include("ops", "route.cuh"), target.architecture()};
}

Program route_logits_program(const RoutingConfig& routing, DType logits, const Target& target) {
  const std::string more = fmt::format("constexpr DType kLogitsType = {};\n", literal(logits));
  return {"route_logits", "top-k of the caller's logits",
          preamble(routing, more) + include("ops", "route_logits.cuh"), target.architecture()};
}

Program ops_program(const Target& target) {
  return {"ops", "a layer's small operations on their own", include("ops", "elementwise.cuh"),
          target.architecture()};
}

}  // namespace moefuse::cuda
