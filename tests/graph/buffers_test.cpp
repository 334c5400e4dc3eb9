// Command buffers: where they are cut, and that the cuts leave no trace in the result.
#include <fmt/core.h>

#include <random>
#include <set>

#include "core/refusal.h"
#include "cuda/jit/jit_fixture.h"
#include "cuda/launch/configs.h"
#include "cuda/runtime/device.h"
#include "graph/operations.h"
#include "graph/plans.h"
#include "support/backends.h"

namespace moefuse::test {
namespace {

using graph::CommandBuffers;
using graph::make_plan;
using graph::Plan;

constexpr int kTokens = 5;
constexpr int kMostUnrelated = 200;

// Two layers, a router and a reduce, and an activation, each fed by the one before. The host's own
// nodes are fills, which need no kernel on a GPU. The last of them clears the first layer's output,
// so buffers that ran out of order would show.
class Model {
 public:
  explicit Model(Device device) : device_(device), graph_(device) {
    const LayerSpec spec = random_layer(kPlainLayer, DType::kF8E4M3).to(device);
    const int x = graph_.input(random_input(kTokens, kPlainLayer.hidden, DType::kF32));
    const int first = add_layer(graph_, x, spec, Style::kGgml, false);
    const int second = add_layer(graph_, first, spec, Style::kGgml, true);
    const int logits = graph_.slice(second, -1, 0, spec.routing.num_experts);
    const auto [ids, weights] = add_routing(graph_, logits, {Style::kGgml, spec.routing});
    const int values = graph_.reshape(second, {kTokens, 8, kPlainLayer.hidden / 8});
    const int sum = add_reduce(graph_, values, weights, Style::kGgml);
    const int gate = graph_.slice(first, -1, 0, kPlainLayer.hidden / 8);
    const int out =
        add_activation(graph_, gate, sum, Activation::named("swigluoai"), Style::kTorch);
    graph_.nodes.push_back({Op::kFill, {}, graph_.nodes[first].value});
    for (const int node : {first, second, ids, out}) {
      graph_.nodes[node].is_output = true;
      outputs_.push_back(graph_.nodes[node].value);
    }
    unrelated_ = {Op::kFill, {}, Tensor::empty(DType::kF32, {4}, device)};
  }

  // The groups that ran fused, and every output's bits.
  struct Outcome {
    std::vector<std::vector<int>> groups;
    std::vector<Tensor> outputs;
  };

  Outcome run(int unrelated, int buffers, bool moves_boundaries = true, int replays = 0) const {
    Builder graph = graph_;
    for (Node& node : graph.nodes) {
      for (int& input : node.inputs) input += unrelated;
    }
    graph.nodes.insert(graph.nodes.begin(), unrelated, unrelated_);
    const Plan plan = make_plan(graph.nodes);
    const std::vector<int> boundaries = moves_boundaries
                                            ? buffer_boundaries(plan, buffers)
                                            : graph::even_boundaries(plan.num_nodes, buffers);
    poison_outputs();
    const CommandBuffers commands(
        plan, boundaries, [&](int node, Stream stream) { run_on_host(graph, node, stream); },
        device_);
    for (int i = 0; i < replays; ++i) {
      synchronize(device_);
      poison_outputs();
      commands.replay();
    }
    synchronize(device_);

    Outcome outcome;
    for (int buffer = 0; buffer < buffers; ++buffer) {
      for (const graph::Step& step : steps(plan, boundaries[buffer], boundaries[buffer + 1])) {
        if (step.group == nullptr) continue;
        for (int& node : outcome.groups.emplace_back(step.group->nodes)) node -= unrelated;
      }
    }
    for (const Tensor& output : outputs_) {
      copy(output, outcome.outputs.emplace_back(Tensor::empty(output.dtype, output.shape)));
    }
    return outcome;
  }

 private:
  void poison_outputs() const {
    for (const Tensor& output : outputs_) copy(poisoned(output.dtype, output.shape), output);
  }

  // On a GPU this host has no kernels, so a group that is cut in two is not computed at all.
  void run_on_host(const Builder& graph, int node, Stream stream) const {
    const Tensor& value = graph.nodes[node].value;
    if (device_.kind == DeviceKind::kCpu) {
      graph.run(node);
    } else if (graph.nodes[node].op == Op::kFill) {
      cuda::fill_bytes(device_.index, value.data, 0, value.num_bytes(), stream);
    }
  }

  Device device_;
  Builder graph_;
  std::vector<Tensor> outputs_;
  Node unrelated_;
};

bool same_outputs(const Model::Outcome& a, const Model::Outcome& b) {
  return std::ranges::equal(a.outputs, b.outputs, [](const Tensor& x, const Tensor& y) {
    return static_cast<bool>(same_bits(x, y));
  });
}

// Both ends of the range, and seeded draws between them.
std::set<int> unrelated_counts(int buffers) {
  std::mt19937 random(buffers);
  std::set<int> counts = {0, kMostUnrelated};
  while (counts.size() < 12) counts.insert(static_cast<int>(random() % kMostUnrelated));
  return counts;
}

using Buffers = BackendTest;
MOEFUSE_TEST_ON(Buffers, every_device());

TEST_P(Buffers, GiveTheSameGroupsAndBitsWhereverTheGraphIsCut) {
  const Model model(backend().device);
  const Model::Outcome expected = model.run(0, 1);
  ASSERT_EQ(expected.groups.size(), 5U);
  for (const double value : values_of(expected.outputs.back()).values) {
    ASSERT_TRUE(std::isfinite(value));
  }
  for (int buffers = 1; buffers <= graph::kMaxBuffers; ++buffers) {
    for (const int unrelated : unrelated_counts(buffers)) {
      SCOPED_TRACE(fmt::format("{} buffers, {} unrelated nodes", buffers, unrelated));
      const Model::Outcome outcome = model.run(unrelated, buffers);
      ASSERT_EQ(outcome.groups, expected.groups);
      ASSERT_TRUE(same_outputs(outcome, expected));
    }
  }
}

TEST_P(Buffers, WithoutTheBoundaryRuleGroupsAndBitsChange) {
  const Model model(backend().device);
  const Model::Outcome expected = model.run(0, 1);
  const Model::Outcome outcome = model.run(0, graph::kMaxBuffers, false);
  EXPECT_NE(outcome.groups, expected.groups);
  EXPECT_FALSE(same_outputs(outcome, expected));
}

TEST_P(Buffers, ReplayGivesTheSameBits) {
  const Model model(backend().device);
  EXPECT_TRUE(same_outputs(model.run(70, 4, true, 2), model.run(0, 1)));
}

TEST_P(Buffers, RunTheActivationAndTheReduceAsTheHostWould) {
  const auto build = [](Device device, DType dtype) {
    Builder graph(device);
    const int both = graph.input(random_normal(dtype, {kTokens, 3, 600}, 1, 4));
    const int gate = graph.slice(both, -1, 0, 300);
    const int up = graph.slice(both, -1, 300, 300);
    const int values =
        add_activation(graph, gate, up, Activation::named("swigluoai"), Style::kGgml);
    const int weights = graph.input(random_normal(dtype, {kTokens, 3}, 2, 1));
    const int sum = add_reduce(graph, values, weights, Style::kTorch);
    graph.add({Op::kCopy, {sum}}, graph.shape(sum), dtype);
    return graph;
  };
  for (const auto& [dtype, tolerance] : {std::pair{DType::kF32, 1e-5}, {DType::kBF16, 0x1p-7}}) {
    const Builder host = build(Device::cpu(), dtype);
    host.run_unfused();
    const Builder graph = build(backend().device, dtype);
    const Plan plan = make_plan(graph.nodes);
    ASSERT_EQ(patterns_of(plan), "activation reduce");
    const CommandBuffers commands(
        plan, buffer_boundaries(plan, 2), [](int, Stream) {}, backend().device);
    synchronize(backend().device);
    const std::vector<double> expected = host.read(plan.num_nodes - 1);
    const std::vector<double> result = values_of(graph.nodes.back().value).values;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      ASSERT_NEAR(result[i], expected[i], tolerance * std::abs(expected[i]) + 1e-4) << i;
    }
  }
}

TEST(Ops, CompileForTheGpuWithoutSpills) {
  if (const auto reason = cuda::why_skip_nvrtc()) GTEST_SKIP() << *reason;
  const std::string log = cuda::compile(cuda::ops_program(cuda::kHopper)).log;
  EXPECT_THAT(log,
              testing::ContainsRegex("moefuse_activate[^0-9]*0 bytes stack frame, 0 bytes spill"));
  EXPECT_THAT(log,
              testing::ContainsRegex("moefuse_reduce[^0-9]*0 bytes stack frame, 0 bytes spill"));
}

TEST(Boundaries, MakeAShortFirstBufferAndEvenOthers) {
  EXPECT_EQ(graph::buffer_boundaries({.num_nodes = 10000}, 4),
            (std::vector{0, 1000, 4000, 7000, 10000}));
  EXPECT_EQ(graph::buffer_boundaries({.num_nodes = 400}, 3), (std::vector{0, 64, 232, 400}));
  EXPECT_EQ(graph::buffer_boundaries({.num_nodes = 30}, 2), (std::vector{0, 10, 30}));
  EXPECT_EQ(graph::buffer_boundaries({.num_nodes = 30}, 1), (std::vector{0, 30}));
  EXPECT_EQ(graph::buffer_boundaries({}, 2), (std::vector{0, 0, 0}));
}

TEST(Boundaries, MovePastGroupsThatInterleave) {
  const Plan plan = {
      .num_nodes = 400,
      .groups = {
          {.nodes = {60, 70}}, {.nodes = {68, 90}}, {.nodes = {91, 95}}, {.nodes = {232, 240}}}};
  EXPECT_EQ(buffer_boundaries(plan, 3), (std::vector{0, 91, 232, 400}));
}

TEST(CommandBuffers, RefuseBadArgumentsBeforeAnythingRuns) {
  Builder graph;
  const int gate = graph.input(zeros(DType::kF32, {2, 4}));
  add_activation(graph, gate, gate, {}, Style::kGgml);
  graph.nodes[gate].value.data = nullptr;
  const Plan plan = make_plan(graph.nodes);
  const auto run = [&](const std::vector<int>& boundaries) {
    return refusal([&] { CommandBuffers(plan, boundaries, [](int, Stream) { FAIL(); }); });
  };
  EXPECT_EQ(refusal([&] { buffer_boundaries(plan, 10); }), "num_buffers: expected 1 to 9, got 10");
  EXPECT_EQ(run({0, 1}), "boundaries: expected 2 to 10 positions in order from 0 to 2, got [0, 1]");
  EXPECT_EQ(run({0, 2}), "node 0: expected an address for gate, got a null pointer");
}

}  // namespace
}  // namespace moefuse::test
