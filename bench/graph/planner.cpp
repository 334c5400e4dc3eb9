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

// With `splits_layers`, each layer's logits are an output, so that it takes three attempts.
void time_planning(int num_nodes, bool splits_layers) {
  const LayerSpec spec = random_layer(kRecipe, DType::kBF16);
  Builder graph;
  int x = graph.input(random_input(1, kRecipe.hidden, DType::kF32));
  while (std::ssize(graph.nodes) < num_nodes) {
    x = add_layer(graph, x, spec, Style::kGgml);
    graph["logits"].is_output = splits_layers;
  }
  // As a host hands them over: written in one go, and owning no memory.
  std::vector<Node> nodes = graph.nodes;
  for (Node& node : nodes) node.value.owner.reset();
  std::vector<double> times;
  std::size_t groups = 0;
  for (int run = 0; run < kRuns; ++run) {
    const auto start = std::chrono::steady_clock::now();
    groups = graph::make_plan(nodes).groups.size();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    times.push_back(time.count());
  }
  std::ranges::sort(times);
  const double median = times[kRuns / 2];
  fmt::print("{:<8}{:>8}{:>8}{:>10.3f}{:>12.0f}\n", splits_layers ? "split" : "whole", nodes.size(),
             groups, median, 1e6 * median / static_cast<double>(nodes.size()));
}

}  // namespace
}  // namespace moefuse::test

int main() {
  fmt::print("{:<8}{:>8}{:>8}{:>10}{:>12}\n", "layers", "nodes", "groups", "ms", "ns a node");
  for (const bool splits_layers : {false, true}) {
    for (const int num_nodes : {1000, 3000, 10000, 30000, 100000}) {
      moefuse::test::time_planning(num_nodes, splits_layers);
    }
  }
}
