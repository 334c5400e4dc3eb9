// Ops, patterns and plans as text.
#include <algorithm>
#include <array>
#include <string_view>

#include "core/fail.h"
#include "graph/well_formed.h"

namespace moefuse::graph {
namespace {

// In the order of `Op`.
constexpr std::array<std::string_view, 32> kNames = {
    "input",    "other",      "reshape",     "slice",  "expand",  "copy",       "fill",
    "add",      "mul",        "div",         "affine", "clamp",   "sigmoid",    "silu",
    "softplus", "sqrt",       "softmax",     "swiglu", "sum",     "top_k",      "gather",
    "scatter",  "is_zero",    "masked_fill", "linear", "mat_vec", "mat_mul_id", "add_id",
    "geglu",    "geglu_tanh", "relu",        "square"};
static_assert(kNames.size() == static_cast<std::size_t>(Op::kSquare) + 1);

}  // namespace

std::string_view name_of(Op op) { return kNames.at(static_cast<std::size_t>(op)); }

Op op_named(std::string_view name) {
  const auto* const found = std::ranges::find(kNames, name);
  if (found == kNames.end()) fail("op: expected one of the planner's, got '{}'", name);
  return static_cast<Op>(found - kNames.begin());
}

std::string to_string(Pattern pattern) {
  constexpr std::array<std::string_view, kPatterns.size()> kNames = {"layer", "experts", "routing",
                                                                     "activation", "reduce"};
  return std::string(kNames.at(static_cast<std::size_t>(pattern)));
}

std::string explain(std::span<const Node> nodes, const Plan& plan) {
  std::string text;
  for (const Group& group : plan.groups) {
    text += fmt::format("fused {}: {} nodes from {} to {}\n", to_string(group.pattern),
                        group.nodes.size(), label(nodes, group.nodes.front()),
                        label(nodes, group.nodes.back()));
  }
  for (const NearMiss& miss : plan.declined) {
    text += fmt::format("declined {} at {}: {}\n", to_string(miss.pattern), label(nodes, miss.node),
                        miss.reason);
  }
  return text;
}

}  // namespace moefuse::graph
