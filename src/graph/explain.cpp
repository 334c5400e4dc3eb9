#include <fmt/core.h>

#include <array>
#include <string_view>

#include "graph/well_formed.h"

namespace moefuse::graph {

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
