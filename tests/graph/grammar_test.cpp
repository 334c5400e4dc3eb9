// Every sentence of the grammar, in both spellings, against the same graph run node by node.
#include "graph/plans.h"

namespace moefuse::test {
namespace {

using graph::make_plan;
using graph::Plan;

constexpr std::array kStyles = {Style::kGgml, Style::kTorch};
// None, one, and as many as k or E, where a wrong axis would have the right size.
constexpr std::array kTokenCounts = {0, 1, 3, 12};

const std::vector<Activation> kActivations = {
    {},
    {.clamp = 2.0F},
    {.clamp = 2.0F, .clamp_after = true},
    {.alpha = 1.702F, .up_bias = 1.0F, .clamp = 2.0F},
    {.alpha = 1.702F, .up_bias = 1.0F, .clamp = 2.0F, .clamp_after = true},
    {.alpha = 0.5F},
    {.up_bias = -1.0F}};

std::vector<RouterChain> every_router() {
  struct Norm {
    bool normalize;
    float min;
    float eps;
  };
  std::vector<RouterChain> all;
  for (const Style style : kStyles) {
    for (const Score score : {Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus}) {
      // The bounds are large enough to change the weights.
      for (const Norm norm : {Norm{false, 0, 0},
                              {true, 0, 0},
                              {true, 2.5F, 0},
                              {true, 0, 0.25F},
                              {true, 2.5F, 0.25F}}) {
        for (const float scale : {1.0F, 2.5F}) {
          Routing routing = {12, 3, score, norm.normalize, norm.min, norm.eps, scale};
          all.push_back({.style = style, .routing = routing, .is_late = true});
          for (const bool has_bias : {false, true}) {
            all.push_back({style, routing, has_bias});
            for (const int group_top : {1, 2}) {
              all.push_back({style, routing, has_bias});
              all.back().routing.num_groups = 4;
              all.back().routing.top_groups = 2;
              all.back().routing.group_top = group_top;
            }
          }
        }
      }
    }
  }
  return all;
}

// What is left to the host computes nothing.
void expect_one_whole_group(const Builder& graph, const Plan& plan, const std::string& pattern) {
  ASSERT_EQ(patterns_of(plan), pattern) << explain(graph.nodes, plan);
  EXPECT_TRUE(plan.declined.empty()) << explain(graph.nodes, plan);
  for (const graph::Step& step : steps(plan, 0, plan.num_nodes)) {
    EXPECT_TRUE(step.group != nullptr || !is_computed(graph.nodes[step.node].op)) << step.node;
  }
}

TEST(Grammar, EveryRouterGivesTheUnfusedResultAtEveryT) {
  const std::vector<RouterChain> routers = every_router();
  ASSERT_EQ(routers.size(), 420U);
  for (const RouterChain& chain : routers) {
    std::vector<int> first_nodes;
    for (const int tokens : kTokenCounts) {
      SCOPED_TRACE(testing::Message() << "router " << &chain - routers.data() << ", T " << tokens);
      Builder graph;
      const int logits = graph.input(random_normal(DType::kF32, {tokens, 12}, 1, 2));
      const auto [ids, weights] = add_routing(graph, logits, chain);
      graph.nodes[ids].is_output = graph.nodes[weights].is_output = true;
      const Plan plan = make_plan(graph.nodes);
      ASSERT_NO_FATAL_FAILURE(expect_one_whole_group(graph, plan, "routing"));
      if (!chain.is_late) {
        EXPECT_TRUE(plan.groups[0].routing == chain.routing);
      }
      if (first_nodes.empty()) first_nodes = plan.groups[0].nodes;
      EXPECT_EQ(plan.groups[0].nodes, first_nodes);
      expect_the_unfused_result(graph, plan, {ids, weights}, 2e-6);
    }
  }
}

TEST(Grammar, EveryActivationGivesTheUnfusedResult) {
  for (const Style style : kStyles) {
    for (const Activation& activation : kActivations) {
      Builder graph;
      const int gate = graph.input(random_normal(DType::kF32, {2, 3, 1100}, 1, 3));
      const int up = graph.input(random_normal(DType::kBF16, {2, 3, 1100}, 2, 3));
      const int out = add_activation(graph, gate, up, activation, style);
      const Plan plan = make_plan(graph.nodes);
      ASSERT_NO_FATAL_FAILURE(expect_one_whole_group(graph, plan, "activation"));
      EXPECT_TRUE(plan.groups[0].activation == activation);
      expect_the_unfused_result(graph, plan, {out});
    }
  }
}

TEST(Grammar, TheReduceTakesAnyK) {
  for (const Style style : kStyles) {
    for (const int k : {1, 2, 3, 8, 16, 33, 100}) {
      for (const int tokens : kTokenCounts) {
        SCOPED_TRACE(testing::Message() << "k " << k << ", T " << tokens);
        Builder graph;
        const int width = k == 2 ? 1100 : 3;
        const int values = graph.input(random_normal(DType::kF32, {tokens, k, width}, 1, 1));
        const int weights = graph.input(random_normal(DType::kF32, {tokens, k}, 2, 1));
        const int out = add_reduce(graph, values, weights, style);
        const Plan plan = make_plan(graph.nodes);
        ASSERT_NO_FATAL_FAILURE(expect_one_whole_group(graph, plan, "reduce"));
        expect_the_unfused_result(graph, plan, {out});
      }
    }
  }
}

void check_experts_and_layer(const LayerSpec& spec, Style style, bool is_merged, int tokens) {
  const Tensor x = random_input(tokens, spec.experts.hidden_width(), DType::kF32);
  Builder layer;
  const int out = add_layer(layer, layer.input(x), spec, style, is_merged);
  const Plan whole = make_plan(layer.nodes);
  ASSERT_NO_FATAL_FAILURE(expect_one_whole_group(layer, whole, "layer"));
  EXPECT_TRUE(whole.groups[0].activation == spec.experts.activation);
  expect_the_unfused_result(layer, whole, {out});

  Builder experts;
  const Dims shape = {tokens, spec.routing.top_k};
  const ChoiceNodes choice = {experts.input(make_tensor(DType::kI32, shape, {5, 0, 5, 7, 2})),
                              experts.input(random_normal(DType::kF32, shape, 3, 1))};
  const int sum = add_experts(experts, experts.input(x), choice, spec.experts, style, is_merged);
  const Plan part = make_plan(experts.nodes);
  ASSERT_NO_FATAL_FAILURE(expect_one_whole_group(experts, part, "experts"));
  expect_the_unfused_result(experts, part, {sum});
}

TEST(Grammar, EveryFormOfTheExpertsGivesTheUnfusedResultAloneAndInALayer) {
  std::vector<Activation> activations = kActivations;
  for (const char* name : {"geglu", "geglu_tanh", "relu2"}) {
    activations.push_back(Activation::named(name));
  }
  for (const Style style : kStyles) {
    for (const bool is_merged : {false, true}) {
      for (const Activation& activation : activations) {
        for (const bool has_biases : {false, true}) {
          for (const auto& [k, tokens] : {std::pair{1, 3}, {3, 0}, {3, 1}, {3, 3}}) {
            SCOPED_TRACE(testing::Message() << "merged " << is_merged << ", biases " << has_biases
                                            << ", k " << k << ", T " << tokens);
            LayerRecipe recipe = kSmallLayer;
            recipe.routing.top_k = k;
            if (has_biases) recipe.biases = DType::kF32;
            LayerSpec spec = random_layer(recipe, DType::kF32);
            spec.experts.activation = activation;
            check_experts_and_layer(spec, style, is_merged, tokens);
          }
        }
      }
    }
  }
}

TEST(Grammar, TheSquareOfAnotherFunctionIsNoActivation) {
  LayerRecipe recipe = kSmallLayer;
  recipe.activation = Activation::named("relu2");
  Builder graph;
  const int x = graph.input(random_input(3, 64, DType::kF32));
  const int out = add_layer(graph, x, random_layer(recipe, DType::kF32), Style::kGgml);
  graph["relu"].op = Op::kSilu;
  const Plan plan = make_plan(graph.nodes);
  EXPECT_EQ(patterns_of(plan), "routing reduce");
  expect_the_unfused_result(graph, plan, {out});
}

TEST(Grammar, Fp8WeightsBringTheirScales) {
  for (const bool is_merged : {false, true}) {
    check_experts_and_layer(random_layer(kPlainLayer, DType::kF8E4M3), Style::kGgml, is_merged, 2);
  }
}

TEST(Grammar, EveryRouterJoinsALayer) {
  const LayerSpec spec = random_layer(
      {.routing = {.num_experts = 12, .top_k = 3}, .hidden = 32, .inner = 32}, DType::kF32);
  for (const RouterChain& chain : every_router()) {
    Builder graph;
    const int x = graph.input(random_input(2, 32, DType::kF32));
    const int logits = graph.add({Op::kLinear, {x, graph.input(spec.router_weight)}}, {2, 12});
    const int out =
        add_experts(graph, x, add_routing(graph, logits, chain), spec.experts, chain.style, true);
    const Plan plan = make_plan(graph.nodes);
    ASSERT_NO_FATAL_FAILURE(expect_one_whole_group(graph, plan, "layer"));
    expect_the_unfused_result(graph, plan, {out});
  }
}

TEST(Grammar, LeadingAxesOfOneDoNoHarm) {
  for (const int tokens : kTokenCounts) {
    Builder graph;
    const int x = graph.input(random_input(tokens, 64, DType::kF32));
    const int out = add_layer(graph, x, random_layer(kSmallLayer, DType::kF32), Style::kGgml);
    // As ggml has it, with four axes to every tensor.
    for (Node& node : graph.nodes) {
      const Tensor value = node.value;
      node.value.shape = node.value.strides = {1, 1, 1, 1};
      for (int axis = 0; axis < value.rank(); ++axis) {
        node.value.shape[4 - value.rank() + axis] = value.shape[axis];
        node.value.strides[4 - value.rank() + axis] = value.strides[axis];
      }
    }
    const Plan plan = make_plan(graph.nodes);
    ASSERT_NO_FATAL_FAILURE(expect_one_whole_group(graph, plan, "layer"));
    expect_the_unfused_result(graph, plan, {out});
  }
}

}  // namespace
}  // namespace moefuse::test
