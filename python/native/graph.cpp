#include "graph.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string>
#include <vector>

#include "core/fail.h"
#include "ffi/dlpack.h"
#include "ffi/function.h"
#include "ffi/json.h"
#include "ffi/specs.h"
#include "graph/operations.h"
#include "graph/well_formed.h"
#include "layer/ops.h"
#include "moefuse/graph.h"

namespace moefuse::python {
namespace {

// A length, then the entries.
template <typename Integer>
std::vector<Integer> read_list(Arguments& arguments, std::string_view name) {
  std::vector<Integer> list;
  for (int left = arguments.integer(name); left > 0; --left)
    list.push_back(arguments.integer(name));
  return list;
}

void read_dtype(Arguments& arguments, graph::Node& node) {
  const std::string_view name = arguments.text("dtype");
  node.is_opaque = true;
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16, DType::kI32, DType::kI64}) {
    if (name != to_string(dtype)) continue;
    node.value.dtype = dtype;
    node.is_opaque = false;
  }
}

graph::Node read_node(Arguments& arguments) {
  graph::Node node{.op = graph::op_named(arguments.text("op")),
                   .inputs = read_list<int>(arguments, "inputs")};
  node.value.shape = Dims(read_list<std::int64_t>(arguments, "shape"));
  node.value.strides = Dims(read_list<std::int64_t>(arguments, "strides"));
  read_dtype(arguments, node);
  const std::optional<int> gpu = arguments.optional(&Arguments::integer, "gpu");
  node.value.device = gpu ? Device::cuda(*gpu) : Device::cpu();
  node.is_output = arguments.boolean("is_output");
  node.axis = arguments.integer("axis");
  node.start = arguments.integer("start");
  node.count = arguments.integer("count");
  node.factor = arguments.real("factor");
  node.offset = arguments.real("offset");
  node.lower = arguments.real("lower");
  node.upper = arguments.real("upper");
  node.name = arguments.text("name");
  return node;
}

std::string json_of(const std::vector<graph::Operand>& operands) {
  std::vector<std::string> entries;
  for (const auto& [role, node, view] : operands) {
    entries.push_back(fmt::format(R"("{}": [{}, {}])", role, node, to_string(view.shape)));
  }
  return fmt::format("{{{}}}", fmt::join(entries, ", "));
}

// The specs are lists, in the order of the Python constructors' parameters.
std::string json_of(const graph::Group& group) {
  return fmt::format(
      R"({{"pattern": "{}", "nodes": [{}], "position": {}, "inputs": {}, "outputs": {}, )"
      R"("routing": {}, "activation": {}}})",
      to_string(group.pattern), fmt::join(group.nodes, ", "), group.position, json_of(group.inputs),
      json_of(group.outputs), fields_of(group.routing).dump(), fields_of(group.activation).dump());
}

// Nodes on "mps" are described as the CPU's, whose pieces take the same operands.
std::optional<std::string> why_unsupported_beside_mps(const graph::Group& group,
                                                      const std::vector<bool>& on_mps) {
  const bool is_on_mps = on_mps[group.outputs[0].node];
  for (const graph::Operand& input : group.inputs) {
    if (on_mps[input.node] != is_on_mps) return "expected all operands on one device";
  }
  if (is_on_mps &&
      (group.pattern == graph::Pattern::kLayer || group.pattern == graph::Pattern::kExperts)) {
    return "on mps the expert GEMMs stay with PyTorch";
  }
  return graph::why_unsupported(group, /*host_converts=*/true);
}

Tensor read_view(Arguments& arguments, std::string_view name) {
  return view_of(arguments.tensor(name), name);
}

}  // namespace

TVMFFIAny make_plan(Arguments& arguments) {
  std::vector<graph::Node> nodes;
  std::vector<bool> on_mps;
  for (int left = arguments.integer("nodes"); left > 0; --left) {
    nodes.push_back(read_node(arguments));
    on_mps.push_back(arguments.boolean("on_mps"));
  }
  graph::PlanOptions options{.host_converts = true};
  if (std::find(on_mps.begin(), on_mps.end(), true) != on_mps.end()) {
    options.why_unsupported = [&](const graph::Group& group) {
      return why_unsupported_beside_mps(group, on_mps);
    };
  }
  const graph::Plan plan = graph::make_plan(nodes, options);
  std::vector<std::string> groups;
  for (const graph::Group& group : plan.groups) groups.push_back(json_of(group));
  return make_function([json = fmt::format("[{}]", fmt::join(groups, ", ")),
                        explanation = graph::explain(nodes, plan)](Arguments& lookup) {
    return make_text(lookup.text("member") == "groups" ? json : explanation);
  });
}

TVMFFIAny fusion_counts(Arguments& /*arguments*/) {
  std::vector<std::string> entries;
  for (const graph::Pattern pattern : graph::kPatterns) {
    const auto [fused, declined] = graph::fusion_count(pattern);
    entries.push_back(fmt::format(R"("{}": [{}, {}])", to_string(pattern), fused, declined));
  }
  return make_text(fmt::format("{{{}}}", fmt::join(entries, ", ")));
}

TVMFFIAny make_activate(Arguments& arguments) {
  return make_function([activation = read_spec<Activation>(arguments)](Arguments& call) {
    const Tensor gate = read_view(call, "gate");
    const Tensor up = read_view(call, "up");
    activate(gate, up, activation, read_view(call, "out"), current_stream(gate.device));
    return kNone;
  });
}

TVMFFIAny reduce(Arguments& arguments) {
  const Tensor values = read_view(arguments, "values");
  const Tensor weights = read_view(arguments, "weights");
  moefuse::reduce(values, weights, read_view(arguments, "out"), current_stream(values.device));
  return kNone;
}

}  // namespace moefuse::python
