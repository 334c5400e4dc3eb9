// Graphs that llama.cpp gave to the plug-in, with their addresses. `make record-llama` writes them.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "moefuse/graph.h"
#include "recording.h"

namespace moefuse::test {
namespace {

const std::filesystem::path kTests = MOEFUSE_TESTS;
const std::filesystem::path kGraphs = kTests / "llama/graphs";

// Both ways, so that a pattern that stops firing shows too.
TEST(RecordedGraphs, FuseAsTheTableSays) {
  std::set<std::string> rows;
  for (const auto& entry : std::filesystem::directory_iterator(kGraphs)) {
    std::map<graph::Pattern, graph::Count> counts;
    std::ifstream file(entry.path());
    for (auto nodes = llama::read_graph(file); !nodes.empty(); nodes = llama::read_graph(file)) {
      const graph::Plan plan = graph::make_plan(nodes);
      for (const graph::Group& group : plan.groups) ++counts[group.pattern].fused;
      for (const graph::NearMiss& miss : plan.declined) ++counts[miss.pattern].declined;
    }
    std::string family_and_mode = entry.path().stem();
    family_and_mode[family_and_mode.rfind('-')] = ',';
    for (const auto& [pattern, count] : counts) {
      rows.insert(fmt::format("llama.cpp/{},{},{},{}", family_and_mode, to_string(pattern),
                              count.fused, count.declined));
    }
  }
  std::set<std::string> recorded;
  std::ifstream table(kTests / "python/fusion_counts.csv");
  for (std::string row; std::getline(table, row);) {
    if (row.starts_with("llama.cpp/")) recorded.insert(row);
  }
  EXPECT_FALSE(recorded.empty());
  EXPECT_EQ(rows, recorded);
}

graph::Group first_layer(const std::string& family) {
  std::ifstream file(kGraphs / (family + "-prefill.jsonl"));
  return graph::make_plan(llama::read_graph(file)).groups.at(0);
}

TEST(RecordedGraphs, GiveEachFamilyItsOwnSpec) {
  const graph::Group qwen = first_layer("qwen3moe");
  EXPECT_EQ(qwen.routing,
            (Routing{.num_experts = 16, .top_k = 4, .normalize = true, .norm_min = 0x1p-14F}));
  EXPECT_EQ(qwen.activation, Activation{});
  EXPECT_EQ(qwen.find("up").value().dtype, DType::kGgufQ4_K);
  EXPECT_EQ(qwen.find("down").value().dtype, DType::kGgufQ6_K);

  const graph::Group gpt_oss = first_layer("gpt-oss");
  EXPECT_EQ(gpt_oss.routing, (Routing{.num_experts = 16, .top_k = 4, .normalize = true}));
  EXPECT_EQ(gpt_oss.activation, Activation::named("swigluoai"));
  for (const char* role : {"logit_bias", "gate_bias", "up_bias", "down_bias"}) {
    EXPECT_TRUE(gpt_oss.find(role)) << role;
  }

  const graph::Group dots = first_layer("dots1");
  EXPECT_EQ(dots.routing, (Routing{.num_experts = 16,
                                   .top_k = 4,
                                   .score = Score::kSigmoid,
                                   .normalize = true,
                                   .norm_min = 0x1p-14F,
                                   .scale = 2.5F,
                                   .num_groups = 4,
                                   .top_groups = 2}));
  EXPECT_TRUE(dots.find("selection_bias"));
}

TEST(RecordedGraphs, GiveGemmaAndNemotronTheirActivations) {
  std::ifstream file(kGraphs / "gemma4-prefill.jsonl");
  EXPECT_EQ(graph::make_plan(llama::read_graph(file)).groups.at(0).pattern,
            graph::Pattern::kRouting);
  const graph::Group gemma = graph::make_plan(llama::read_graph(file)).groups.at(0);
  EXPECT_EQ(gemma.pattern, graph::Pattern::kExperts);
  EXPECT_EQ(gemma.activation, Activation::named("geglu_tanh"));

  const graph::Group nemotron = first_layer("nemotron");
  EXPECT_EQ(nemotron.pattern, graph::Pattern::kLayer);
  EXPECT_EQ(nemotron.activation, Activation::named("relu2"));
}

}  // namespace
}  // namespace moefuse::test
