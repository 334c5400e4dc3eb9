#include "recording.h"

#include <bit>
#include <istream>
#include <nlohmann/json.hpp>
#include <ostream>

#include "core/fail.h"
#include "graph/well_formed.h"

namespace moefuse::llama {
namespace {

using graph::Node;
using Json = nlohmann::ordered_json;

// The fields that are written only where they differ from the default. They are written as text,
// since JSON has no number for infinity.
template <typename Visit>
void for_each_constant(const Visit& visit) {
  visit("opaque", &Node::is_opaque);
  visit("output", &Node::is_output);
  visit("axis", &Node::axis);
  visit("start", &Node::start);
  visit("count", &Node::count);
  visit("factor", &Node::factor);
  visit("offset", &Node::offset);
  visit("lower", &Node::lower);
  visit("upper", &Node::upper);
}

DType parse_dtype(const std::string& name) {
  for (std::size_t i = 0; i < std::size(detail::kDTypes); ++i) {
    if (to_string(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  fail("dtype: expected one of the library's, got '{}'", name);
}

Node parse_node(const Json& fields) {
  const auto dims = [&](const char* key) {
    return Dims(fields.at(key).get<std::vector<std::int64_t>>());
  };
  Node node{.op = graph::op_named(fields.at("op").get<std::string>()),
            .inputs = fields.at("inputs"),
            .value = {.data = std::bit_cast<void*>(fields.at("address").get<std::uintptr_t>()),
                      .dtype = parse_dtype(fields.at("dtype")),
                      .shape = dims("shape"),
                      .strides = dims("strides")},
            .name = fields.at("name")};
  for_each_constant([&](const char* key, auto field) {
    if (!fields.contains(key)) return;
    node.*field =
        static_cast<std::decay_t<decltype(node.*field)>>(std::stod(fields[key].get<std::string>()));
  });
  return node;
}

}  // namespace

void write_graph(std::span<const Node> nodes, std::ostream& stream) {
  for (const Node& node : nodes) {
    const Tensor& value = node.value;
    Json fields = {{"op", graph::name_of(node.op)},
                   {"name", node.name},
                   {"inputs", node.inputs},
                   {"dtype", to_string(value.dtype)},
                   {"shape", std::vector(value.shape.begin(), value.shape.end())},
                   {"strides", std::vector(value.strides.begin(), value.strides.end())},
                   {"address", std::bit_cast<std::uintptr_t>(value.data)}};
    for_each_constant([&](const char* key, auto field) {
      if (node.*field != Node().*field) fields[key] = fmt::format("{}", +(node.*field));
    });
    stream << fields << '\n';
  }
  stream << '\n';
}

std::vector<Node> read_graph(std::istream& stream) {
  std::vector<Node> nodes;
  for (std::string line; std::getline(stream, line) && !line.empty();)
    nodes.push_back(parse_node(Json::parse(line)));
  return nodes;
}

}  // namespace moefuse::llama
