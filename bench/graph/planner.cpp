// Times `make_plan` on graphs that are nothing but DeepSeek-V3's kind of layer, as llama.cpp spells
// it. A real model's attention nodes would each cost less.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "graph/chains.h"
#include "support/specs.h"

namespace moefuse::test {
namespace {

constexpr int kRuns = 51;
constexpr LayerRecipe kRecipe = {.routing = {.num_experts = 32,
                                             .top_k = 8,
                                             .score = Score::kSigmoid,
                                             .normalize = true,
                                             .norm_min = 0x1p-14F,
                                             .scale = 2.5F,
                                             .num_groups = 8,
                                             .top_groups = 4},
                                 .hidden = 32,
                                 .inner = 32,
                                 .selection_bias = true};

struct Scenario {
  std::string_view name;
  // The layer is then declined, and fused as its routing and its experts.
  bool logits_are_outputs = false;
  // Every part of every chain is then tried in turn, and checked up to the last rule.
  bool host_runs_nothing = false;
};

void time_planning(int num_nodes, const Scenario& scenario) {
  const LayerSpec spec = random_layer(kRecipe, DType::kBF16);
  Builder graph;
  int x = graph.input(random_input(1, kRecipe.hidden, DType::kF32));
  while (std::ssize(graph.nodes) < num_nodes) {
    x = add_layer(graph, x, spec, Style::kGgml);
    graph["logits"].is_output = scenario.logits_are_outputs;
  }
  // As a host hands them over: written in one go, and owning no memory.
  std::vector<Node> nodes = graph.nodes;
  for (Node& node : nodes) node.value.owner.reset();
  graph::PlanOptions options;
  if (scenario.host_runs_nothing) {
    options.why_unsupported = [](const graph::Group&) { return "the host has no such kernel"; };
  }
  std::vector<double> times;
  std::size_t groups = 0;
  for (int run = 0; run < kRuns; ++run) {
    const auto start = std::chrono::steady_clock::now();
    groups = graph::make_plan(nodes, options).groups.size();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    times.push_back(time.count());
  }
  std::ranges::sort(times);
  const double median = times[kRuns / 2];
  fmt::print("{:<9}{:>8}{:>8}{:>10.3f}{:>12.0f}\n", scenario.name, nodes.size(), groups, median,
             1e6 * median / static_cast<double>(nodes.size()));
}

}  // namespace
}  // namespace moefuse::test

int main() {
  fmt::print("{:<9}{:>8}{:>8}{:>10}{:>12}\n", "layers", "nodes", "groups", "ms", "ns a node");
  using moefuse::test::Scenario;
  for (const Scenario& scenario : {Scenario{"whole"},
                                   {.name = "split", .logits_are_outputs = true},
                                   {.name = "declined", .host_runs_nothing = true}}) {
    for (const int num_nodes : {1000, 3000, 10000, 30000, 100000}) {
      moefuse::test::time_planning(num_nodes, scenario);
    }
  }
}
