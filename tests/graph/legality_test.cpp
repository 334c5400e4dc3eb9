// Each case alters one thing in a graph that fuses whole.
#include <functional>

#include "core/refusal.h"
#include "graph/operations.h"
#include "graph/plans.h"

namespace moefuse::test {
namespace {

using graph::make_plan;
using graph::Pattern;
using graph::Plan;
using graph::Rule;

Builder router(Score score, Style style = Style::kGgml) {
  Routing routing = kSmallLayer.routing;
  routing.score = score;
  routing.norm_min = 0x1p-14F;
  Builder graph;
  // T is k, so that a wrong axis has the right size.
  const int logits = graph.input(random_normal(DType::kF32, {3, 8}, 1, 2), "logits");
  graph.nodes[add_routing(graph, logits, {style, routing, true}).weights].is_output = true;
  graph["ids"].is_output = true;
  return graph;
}

Builder softmax_router() { return router(Score::kSoftmax); }
Builder softplus_router() { return router(Score::kSqrtSoftplus, Style::kTorch); }

Builder layer_of(bool is_merged) {
  LayerRecipe recipe = kSmallLayer;
  recipe.activation.clamp = 2.0F;
  Builder graph;
  const int x = graph.input(random_input(3, 64, DType::kF32), "x");
  add_layer(graph, x, random_layer(recipe, DType::kF32), Style::kGgml, is_merged);
  graph["out"].is_output = true;
  return graph;
}

Builder layer() { return layer_of(true); }
Builder split_layer() { return layer_of(false); }

// Puts a node in front of the one named, and returns its position.
int insert(Builder& graph, std::string_view before, Node node) {
  const int position = graph.find(before);
  for (Node& later : graph.nodes) {
    for (int& input : later.inputs) input += input >= position ? 1 : 0;
  }
  graph.nodes.insert(graph.nodes.begin() + position, std::move(node));
  return position;
}

// Makes the node named read a copy of its own in place of one input.
void cut_edge(Builder& graph, std::string_view reader, int which,
              const std::vector<double>& values) {
  const Tensor like = graph.nodes[graph[reader].inputs[which]].value;
  const int stranger =
      insert(graph, reader, {Op::kInput, {}, make_tensor(like.dtype, like.shape, values)});
  graph[reader].inputs[which] = stranger;
}

struct Breach {
  std::string name;
  Builder (*build)();
  std::function<void(Builder&)> alter;
  Rule rule;
  // The groups that are left.
  std::string fused;
};

void PrintTo(const Breach& breach, std::ostream* stream) { *stream << breach.name; }

// Where the fault is in the chain's tail, the routing up to it still fuses.
const std::vector<Breach> kBreaches = {
    {"SoftmaxScale", softmax_router, [](Builder& g) { g["scores"].factor = 2; }, Rule::kConstant,
     ""},
    {"SoftmaxAxis", softmax_router, [](Builder& g) { g["scores"].axis = 0; }, Rule::kConstant, ""},
    {"SoftmaxMask", softmax_router, [](Builder& g) { g["scores"].inputs.push_back(0); },
     Rule::kEdge, ""},
    {"SoftplusBeta", softplus_router, [](Builder& g) { g["softplus"].factor = 2; }, Rule::kConstant,
     ""},
    {"SoftplusThreshold", softplus_router, [](Builder& g) { g["softplus"].upper = 1; },
     Rule::kConstant, ""},
    {"GgmlMaskOfZero", softmax_router, [](Builder& g) { g["mask"].offset = 0; }, Rule::kConstant,
     ""},
    {"TorchMaskOfZero", softplus_router, [](Builder& g) { g["mask"].offset = 0; }, Rule::kConstant,
     ""},
    {"LaterColumnsOfTheSort", softmax_router, [](Builder& g) { g["ids"].start = 1; },
     Rule::kConstant, ""},
    {"GatherOfBiasedScores", softplus_router,
     [](Builder& g) { g["gather"].inputs[0] = g.find("keys"); }, Rule::kEdge, ""},
    {"RankingOfOtherKeys", softplus_router,
     [](Builder& g) {
       cut_edge(g, "keys", 1, {1, 2, 3});
     },
     Rule::kEdge, ""},
    {"BiasForEachToken", softplus_router,
     [](Builder& g) {
       g["selection_bias"].value = random_normal(DType::kF32, {3, 8}, 1, 1);
     },
     Rule::kEdge, ""},
    {"SumOfOtherWeights", softmax_router, [](Builder& g) { cut_edge(g, "sum", 0, {1}); },
     Rule::kEdge, "routing"},
    {"SumOverTokens", softmax_router, [](Builder& g) { g["sum"].axis = 0; }, Rule::kConstant,
     "routing"},
    {"SumBroadcastOverTokens", softplus_router,
     [](Builder& g) {
       for (const char* name : {"sum", "floor", "eps"})
         g[name].value = Tensor::empty(DType::kF32, {3});
     },
     Rule::kEdge, "routing"},
    {"DenominatorFactor", softmax_router, [](Builder& g) { g["eps"].factor = 2; }, Rule::kConstant,
     "routing"},
    {"DenominatorCeiling", softmax_router, [](Builder& g) { g["floor"].upper = 0.1F; },
     Rule::kConstant, "routing"},
    {"ScaleWithAnOffset", softmax_router, [](Builder& g) { g["scale"].offset = 1; },
     Rule::kConstant, "routing"},
    {"ScoresAreAnOutput", softmax_router, [](Builder& g) { g["scores"].is_output = true; },
     Rule::kGraphOutput, ""},
    {"SumIsAnOutput", softmax_router, [](Builder& g) { g["sum"].is_output = true; },
     Rule::kGraphOutput, "routing"},
    {"ScoresHaveAReader", softmax_router,
     [](Builder& g) {
       g.map({Op::kSqrt, {g.find("scores")}});
     },
     Rule::kOutsideReader, ""},
    {"AViewOfTheScoresHasAReader", softmax_router,
     [](Builder& g) {
       g.map({Op::kSqrt, {g["gather"].inputs[0]}});
     },
     Rule::kOutsideReader, ""},
    {"IdsAreReadEarly", softplus_router,
     [](Builder& g) {
       insert(g, "gather", {Op::kOther, {g.find("ids")}, zeros(DType::kF32, {1})});
     },
     Rule::kOrder, ""},
    {"WeightsOverTheLogits", softplus_router,
     [](Builder& g) { g["scale"].value.data = g["logits"].value.data; }, Rule::kOverlap, "routing"},
    {"IdsOverTheLogits", softplus_router,
     [](Builder& g) { g["ids"].value.data = g["logits"].value.data; }, Rule::kOverlap, ""},
    {"HostReusesTheLogits", softplus_router,
     [](Builder& g) {
       insert(g, "keys", {Op::kFill, {}, g["logits"].value});
     },
     Rule::kOverlap, ""},
    {"TransposedLogits", softmax_router,
     [](Builder& g) {
       g["logits"].value.strides = {1, 3};
     },
     Rule::kLayout, ""},
    {"BiasOf16Bits", softmax_router,
     [](Builder& g) { g["selection_bias"].value.dtype = DType::kBF16; }, Rule::kUnsupported, ""},
    {"LogitsAreAnOutput", layer, [](Builder& g) { g["logits"].is_output = true; },
     Rule::kGraphOutput, "routing experts"},
    {"IdsHaveAReader", layer,
     [](Builder& g) {
       g.map({Op::kCopy, {g.find("ids")}});
     },
     Rule::kOutsideReader, "routing experts"},
    {"RouterReadsAnotherInput", layer,
     [](Builder& g) {
       cut_edge(g, "logits", 0, {1, -2, 3});
     },
     Rule::kEdge, "routing experts"},
    {"DownUsesOtherIds", layer,
     [](Builder& g) {
       cut_edge(g, "product", 2, {1, 4});
     },
     Rule::kEdge, "routing activation reduce"},
    {"UnequalLimits", layer, [](Builder& g) { g["limit"].lower = -1; }, Rule::kConstant,
     "routing activation reduce"},
    {"SlotAddedTwice", layer, [](Builder& g) { --g["out"].inputs[1]; }, Rule::kEdge,
     "routing activation"},
    {"OutputPartlyOverX", layer,
     [](Builder& g) {
       const Tensor both = random_input(4, 64, DType::kF32);
       g["x"].value = both.slice(0, 0, 3);
       g["out"].value = both.slice(0, 1, 4);
     },
     Rule::kOverlap, "routing activation reduce"},
    {"QuantisedWeights", layer, [](Builder& g) { g["matrices"].is_opaque = true; },
     Rule::kUnsupported, "routing activation reduce"},
};

class Legality : public testing::TestWithParam<Breach> {};

TEST_P(Legality, OneBreachDeclinesTheFusion) {
  const Breach& breach = GetParam();
  Builder graph = breach.build();
  const Plan before = make_plan(graph.nodes);
  ASSERT_EQ(before.groups.size(), 1U);
  ASSERT_TRUE(before.declined.empty());
  const graph::Group& whole = before.groups[0];

  breach.alter(graph);
  const Plan after = make_plan(graph.nodes);
  SCOPED_TRACE(explain(graph.nodes, after));
  const auto miss = std::ranges::find(after.declined, whole.pattern, &graph::NearMiss::pattern);
  ASSERT_NE(miss, after.declined.end());
  EXPECT_EQ(miss->rule, breach.rule);
  EXPECT_EQ(std::ranges::count(after.declined, whole.pattern, &graph::NearMiss::pattern), 1);
  EXPECT_EQ(patterns_of(after), breach.fused);
  for (const graph::Group& group : after.groups) EXPECT_LT(group.nodes.size(), whole.nodes.size());

  // An overlap spoils the inputs, so that such a graph cannot be run twice.
  if (breach.rule == Rule::kOverlap) return;
  std::vector<int> outputs;
  for (int node = 0; node < after.num_nodes; ++node) {
    if (graph.nodes[node].is_output) outputs.push_back(node);
  }
  expect_the_unfused_result(graph, after, outputs);
}

INSTANTIATE_TEST_SUITE_P(, Legality, testing::ValuesIn(kBreaches),
                         testing::PrintToStringParamName());

TEST(Planner, TheLayersOutputMayLieOnX) {
  Builder graph = layer();
  graph.run_unfused();
  const std::vector<double> expected = graph.read(graph.find("out"));
  graph["out"].value = graph["x"].value;
  const Plan plan = make_plan(graph.nodes);
  ASSERT_EQ(patterns_of(plan), "layer");
  graph.run_fused(plan);
  const std::vector<double> result = graph.read(graph.find("out"));
  for (std::size_t i = 0; i < result.size(); ++i) ASSERT_NEAR(result[i], expected[i], 1e-4);
}

TEST(Planner, HostNodesMayLieInsideAGroup) {
  Builder graph = layer();
  const int host = insert(graph, "gather", {Op::kSigmoid, {0}, zeros(DType::kF32, {3, 64})});
  const Plan plan = make_plan(graph.nodes);
  ASSERT_EQ(patterns_of(plan), "layer");
  expect_the_unfused_result(graph, plan, {host, graph.find("out")});
}

TEST(Planner, WithoutAddressesRoutingRunsBeforeAnEarlyReaderOfItsIds) {
  Builder graph = softplus_router();
  insert(graph, "gather", {Op::kOther, {graph.find("ids")}});
  for (Node& node : graph.nodes) node.value.data = nullptr;
  const Plan plan = make_plan(graph.nodes);
  ASSERT_EQ(patterns_of(plan), "routing");
  EXPECT_EQ(plan.groups[0].position, graph.find("ids"));
}

// With the library's own question, less whether this machine has a GPU.
Plan plan_for_a_gpu(Builder graph) {
  for (Node& node : graph.nodes) node.value.device = Device::cuda();
  return make_plan(graph.nodes, {.why_unsupported = [](const graph::Group& group) {
                     return graph::why_unsupported(group, false);
                   }});
}

TEST(Planner, WhatTheGpuCannotRunFallsApartIntoSmallerGroups) {
  const Plan plan = plan_for_a_gpu(layer());
  EXPECT_EQ(patterns_of(plan), "routing activation reduce");
  ASSERT_EQ(plan.declined.size(), 2U);
  for (const graph::NearMiss& miss : plan.declined) {
    EXPECT_EQ(miss.reason, "float32 weights: not implemented on the GPU, only on the CPU");
  }
}

TEST(Planner, GateAndUpMayLieApart) {
  Builder graph = split_layer();
  const int gate = graph.find("scale") + 2;
  graph.nodes[gate].value = random_normal(DType::kF32, graph.shape(gate), 1, 0.1);
  const Plan plan = make_plan(graph.nodes);
  ASSERT_EQ(patterns_of(plan), "layer");
  expect_the_unfused_result(graph, plan, {graph.find("out")});

  for (Node& node : graph.nodes) {
    const bool is_bias = node.op == Op::kInput && node.value.shape.rank() == 1;
    if (node.value.dtype == DType::kF32 && !is_bias) node.value.dtype = DType::kBF16;
  }
  EXPECT_EQ(patterns_of(plan_for_a_gpu(graph)), "layer");
}

TEST(Planner, AnUnknownOpIsNotFused) {
  Builder graph = softmax_router();
  graph["scores"].op = Op::kOther;
  const Plan plan = make_plan(graph.nodes);
  EXPECT_TRUE(plan.groups.empty());
  EXPECT_TRUE(plan.declined.empty());
  EXPECT_TRUE(make_plan({}).groups.empty());
}

TEST(Planner, CountsAndExplainsWhatItFusedAndDeclined) {
  Builder graph = layer();
  graph["logits"].is_output = true;
  const graph::Count layers = fusion_count(Pattern::kLayer);
  const graph::Count experts = fusion_count(Pattern::kExperts);
  const Plan plan = make_plan(graph.nodes);
  EXPECT_EQ(fusion_count(Pattern::kLayer).fused, layers.fused);
  EXPECT_EQ(fusion_count(Pattern::kLayer).declined, layers.declined + 1);
  EXPECT_EQ(fusion_count(Pattern::kExperts).fused, experts.fused + 1);
  EXPECT_EQ(fusion_count(Pattern::kExperts).declined, experts.declined);
  EXPECT_EQ(explain(graph.nodes, plan),
            "fused routing: 26 nodes from node 3 (scores) to node 29 (scale)\n"
            "fused experts: 14 nodes from node 30 to node 45 (out)\n"
            "declined layer at node 2 (logits): an inner value is an output of the graph\n");
}

TEST(Planner, AMalformedGraphIsAnErrorThatNamesTheNode) {
  const std::vector<std::pair<std::string, std::function<void(Node&)>>> faults = {
      {"cycle", [](Node& node) { node.inputs[1] = 28; }},
      {"dangling input 99", [](Node& node) { node.inputs[1] = 99; }},
      {"dangling input -1", [](Node& node) { node.inputs[0] = -1; }},
      {"2 to 2 inputs, got 1", [](Node& node) { node.inputs.pop_back(); }},
      {"got [3, 4] from [3, 3] and [3, 1]", [](Node& node) { node.value.shape[1] = 4; }},
      {"sizes from 0 up", [](Node& node) { node.value.shape[0] = -3; }},
      {"a stride for each", [](Node& node) { node.value.strides = {}; }}};
  for (const auto& [text, spoil] : faults) {
    Builder graph = softmax_router();
    spoil(graph["divide"]);
    const std::string message = refusal([&] { make_plan(graph.nodes); });
    EXPECT_TRUE(message.starts_with("node " + std::to_string(graph.find("divide")) + " (divide): "))
        << message;
    EXPECT_NE(message.find(text), std::string::npos) << message;
  }
}

}  // namespace
}  // namespace moefuse::test
