#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "graph/chains.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {

// Such as "routing experts".
inline std::string patterns_of(const graph::Plan& plan) {
  std::string text;
  for (const graph::Group& group : plan.groups) {
    if (!text.empty()) text += ' ';
    text += to_string(group.pattern);
  }
  return text;
}

// Runs the graph node by node and then as planned. Results are compared place by place, so each
// weight is held to that of its own id.
inline void expect_the_unfused_result(const Builder& graph, const graph::Plan& plan,
                                      const std::vector<int>& outputs, double tolerance = 1e-5) {
  graph.run_unfused();
  std::vector<std::vector<double>> expected;
  for (const int output : outputs) expected.push_back(graph.read(output));
  graph.run_fused(plan);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const std::vector<double> result = graph.read(outputs[i]);
    double largest = 0;
    for (const double value : expected[i]) largest = std::max(largest, std::abs(value));
    for (std::size_t j = 0; j < result.size(); ++j) {
      ASSERT_NEAR(result[j], expected[i][j], tolerance * largest)
          << "output " << i << "[" << j << "]";
    }
  }
}

inline constexpr LayerRecipe kSmallLayer = {.routing = {.num_experts = 8,
                                                        .top_k = 3,
                                                        .score = Score::kSigmoid,
                                                        .normalize = true,
                                                        .norm_eps = 1e-20F,
                                                        .scale = 2.5F,
                                                        .num_groups = 4,
                                                        .top_groups = 2},
                                            .hidden = 64,
                                            .inner = 32,
                                            .router = DType::kF32,
                                            .selection_bias = true};

}  // namespace moefuse::test
