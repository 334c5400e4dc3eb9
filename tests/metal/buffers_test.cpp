// An engine with its own Metal host: it plans, cuts the plan into command buffers, and dispatches
// the emulated kernel of each group.
#include <dlfcn.h>
#include <fmt/core.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <stdexcept>

#include "graph/operations.h"
#include "graph/plans.h"
#include "metal/lanes.h"
#include "moefuse/metal.h"

namespace moefuse::test {
namespace {

EmulatedThread compile(const std::string& source) {
  static std::map<std::string, EmulatedThread> kernels;
  if (const auto found = kernels.find(source); found != kernels.end()) return found->second;
  const std::string stem = fmt::format("{}/shader{}", MOEFUSE_METAL_FOLDER, kernels.size());
  std::ofstream(stem + ".metal") << source;
  const std::string command =
      fmt::format("python3 '{0}' '{1}.metal' '{1}.so'", MOEFUSE_METAL_COMPILER, stem);
  if (std::system(command.c_str()) != 0) throw std::runtime_error("failed: " + command);
  void* const library = dlopen((stem + ".so").c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return kernels[source] = reinterpret_cast<EmulatedThread>(dlsym(library, "emulated_thread"));
}

void dispatch(const std::string& source, std::int64_t width, std::array<Tensor, 3> tensors,
              const std::vector<void*>& rest = {}) {
  std::vector<void*> buffers;
  for (const Tensor& tensor : tensors) buffers.push_back(tensor.data);
  for (Tensor& tensor : tensors) buffers.push_back(&tensor.strides[0]);
  buffers.insert(buffers.end(), rest.begin(), rest.end());
  EXPECT_STREQ(
      emulator_dispatch(compile(source), buffers.data(), width, tensors[0].shape[0], 32, false),
      nullptr);
}

void run_group(const graph::Group& group) {
  const auto get = [&](std::string_view role) { return group.find(role).value(); };
  if (group.pattern == graph::Pattern::kRouting) {
    dispatch(metal::route_shader(group.routing, get("logits").dtype, true), 32,
             {get("logits"), get("ids"), get("weights")}, {get("selection_bias").data});
    return;
  }
  const Tensor out = get("out");
  if (group.pattern == graph::Pattern::kActivation) {
    dispatch(
        metal::activation_shader(group.activation, get("gate").dtype, get("up").dtype, out.dtype),
        out.shape[1], {get("gate"), get("up"), out});
    return;
  }
  Tensor values = get("values");
  dispatch(metal::reduce_shader(values.dtype, get("weights").dtype, out.dtype), out.shape[1],
           {values, get("weights"), out}, {&values.strides[1], &values.shape[1]});
}

// Routing, activation and reduce, after `unrelated` nodes that shift the cuts.
Builder make_model(int unrelated) {
  constexpr int kTokens = 3;
  const Routing routing = kSmallLayer.routing;
  Builder graph;
  for (int i = 0; i < unrelated; ++i) graph.add({Op::kFill}, {4});
  const int logits = graph.input(random_normal(DType::kF32, {kTokens, routing.num_experts}, 1, 3));
  const int weights = add_routing(graph, logits, {Style::kGgml, routing, true}).weights;
  const int both = graph.input(random_normal(DType::kF32, {kTokens, routing.top_k, 80}, 2, 4));
  const int gate = graph.slice(both, -1, 0, 40);
  const int up = graph.slice(both, -1, 40, 40);
  const int values = add_activation(graph, gate, up, Activation::named("swigluoai"), Style::kTorch);
  graph.nodes[add_reduce(graph, values, weights, Style::kGgml)].is_output = true;
  return graph;
}

std::vector<double> run(const Builder& graph, const graph::Plan& plan,
                        const std::vector<int>& boundaries) {
  graph.poison();
  for (std::size_t buffer = 0; buffer + 1 < boundaries.size(); ++buffer) {
    for (const graph::Step& step : steps(plan, boundaries[buffer], boundaries[buffer + 1])) {
      step.group != nullptr ? run_group(*step.group) : graph.run(step.node);
    }
  }
  return graph.read(plan.num_nodes - 1);
}

TEST(MetalBuffers, GiveTheSameBitsWhereverTheGraphIsCut) {
  const Builder first = make_model(0);
  const graph::Plan whole = graph::make_plan(first.nodes);
  ASSERT_EQ(patterns_of(whole), "routing activation reduce");
  const std::vector<double> expected = run(first, whole, {0, whole.num_nodes});
  first.run_unfused();
  const std::vector<double> unfused = first.read(whole.num_nodes - 1);
  for (std::size_t i = 0; i < expected.size(); ++i) ASSERT_NEAR(expected[i], unfused[i], 1e-4) << i;

  int changed_by_even_cuts = 0;
  for (const int unrelated : {0, 1, 7, 30, 45, 55, 63, 120, 200}) {
    const Builder graph = make_model(unrelated);
    const graph::Plan plan = graph::make_plan(graph.nodes);
    for (int buffers = 1; buffers <= graph::kMaxBuffers; ++buffers) {
      SCOPED_TRACE(fmt::format("{} buffers, {} unrelated nodes", buffers, unrelated));
      ASSERT_EQ(run(graph, plan, buffer_boundaries(plan, buffers)), expected);
      changed_by_even_cuts +=
          run(graph, plan, graph::even_boundaries(plan.num_nodes, buffers)) != expected;
    }
  }
  // Cuts that ignore the groups do show.
  EXPECT_GT(changed_by_even_cuts, 0);
}

}  // namespace
}  // namespace moefuse::test
