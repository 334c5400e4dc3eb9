#include "graph/well_formed.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "core/fail.h"
#include "graph/shapes.h"

namespace moefuse::graph {
namespace {

// The fewest and the most inputs.
std::pair<int, int> arity(Op op) {
  switch (op) {
    case Op::kInput:
      return {0, 0};
    case Op::kOther:
      return {0, std::numeric_limits<int>::max()};
    case Op::kFill:
      return {0, 1};
    case Op::kSoftmax:
      return {1, 2};
    case Op::kAdd:
    case Op::kMul:
    case Op::kDiv:
    case Op::kSwiGlu:
    case Op::kGeGlu:
    case Op::kGeGluTanh:
    case Op::kGather:
    case Op::kMaskedFill:
    case Op::kMatVec:
      return {2, 2};
    case Op::kScatter:
    case Op::kLinear:
      return {2, 3};
    case Op::kAddId:
      return {3, 3};
    case Op::kMatMulId:
      return {3, 4};
    default:
      return {1, 1};
  }
}

// Whole repeats are allowed, as in ggml.
bool broadcasts(const Dims& from, const Dims& to) {
  for (int axis = -from.rank(); axis < 0; ++axis) {
    const std::int64_t size = size_at(from, axis);
    const std::int64_t target = size_at(to, axis);
    if (size != target && size != 1 && (size == 0 || target % size != 0)) return false;
  }
  return true;
}

bool fits_along_axis(const Node& node, const Dims& first, const Dims& second) {
  if (node.axis < -first.rank() || node.axis >= first.rank()) return false;
  const Split split = split_at(first, node.axis);
  const std::int64_t elements = elements_of(node.value.shape);
  switch (node.op) {
    case Op::kSum:
      return elements == split.outer * split.inner;
    case Op::kSlice:
    case Op::kTopK:
      return node.start >= 0 && node.count >= 0 && node.count <= split.extent - node.start &&
             elements == split.outer * node.count * split.inner;
    case Op::kGather:
      return elements == elements_of(second) * split.inner &&
             (split.outer == 0 || elements_of(second) % split.outer == 0);
    default:
      return node.value.shape == first;
  }
}

bool shapes_fit(std::span<const Node> nodes, const Node& node) {
  const Dims& own = node.value.shape;
  const auto input = [&](std::size_t i) -> const Dims& {
    return i < node.inputs.size() ? nodes[node.inputs[i]].value.shape : own;
  };
  const auto is_product = [&](std::size_t weights, std::int64_t depth, std::int64_t rows) {
    const Tensor& matrix = nodes[node.inputs[weights]].value;
    return width_of(matrix.shape) * values_per_element(matrix.dtype) == depth &&
           elements_of(own) == rows * size_at(matrix.shape, -2);
  };
  switch (node.op) {
    case Op::kInput:
    case Op::kOther:
    case Op::kFill:
      return true;
    case Op::kReshape:
    case Op::kCopy:
      return elements_of(own) == elements_of(input(0));
    case Op::kExpand:
    case Op::kAdd:
    case Op::kMul:
    case Op::kDiv:
    case Op::kMaskedFill:
      return broadcasts(input(0), own) && broadcasts(input(1), own);
    case Op::kSlice:
    case Op::kSoftmax:
    case Op::kSum:
    case Op::kTopK:
    case Op::kGather:
    case Op::kScatter:
      return fits_along_axis(node, input(0), input(1));
    case Op::kLinear:
      return is_product(1, width_of(input(0)), split_at(input(0), -1).outer);
    case Op::kMatVec:
      return is_product(0, size_at(input(1), -2), size_at(input(0), -3)) &&
             size_at(input(1), -3) == size_at(input(0), -3) && width_of(input(1)) == 1;
    case Op::kMatMulId:
      return is_product(0, width_of(input(1)), elements_of(input(2)));
    case Op::kAddId:
      return own == input(0) && elements_of(own) == elements_of(input(2)) * width_of(input(1));
    default:
      return own == input(0) && own == input(1);
  }
}

void check_edges(std::span<const Node> nodes, int index) {
  const Node& node = nodes[index];
  for (const int input : node.inputs) {
    if (input < 0 || input >= std::ssize(nodes)) {
      fail("{}: expected inputs from 0 to {}, got the dangling input {}", label(nodes, index),
           nodes.size() - 1, input);
    }
    if (input >= index) {
      fail("{}: expected earlier nodes as inputs, got {}: the graph has a cycle or is out of order",
           label(nodes, index), label(nodes, input));
    }
  }
  const auto [fewest, most] = arity(node.op);
  if (std::ssize(node.inputs) < fewest || std::ssize(node.inputs) > most) {
    fail("{}: expected {} to {} inputs, got {}", label(nodes, index), fewest, most,
         node.inputs.size());
  }
}

void check_shapes(std::span<const Node> nodes, int index) {
  const Node& node = nodes[index];
  const Tensor& value = node.value;
  if (value.strides.rank() != value.rank() ||
      std::ranges::any_of(value.shape, [](std::int64_t size) { return size < 0; })) {
    fail("{}: expected sizes from 0 up and a stride for each, got shape {} and strides {}",
         label(nodes, index), to_string(value.shape), to_string(value.strides));
  }
  if (shapes_fit(nodes, node)) return;
  std::vector<std::string> shapes;
  for (const int input : node.inputs) shapes.push_back(to_string(nodes[input].value.shape));
  fail("{}: expected shapes that fit its op, got {} from {} (axis {}, start {}, count {})",
       label(nodes, index), to_string(value.shape), fmt::join(shapes, " and "), node.axis,
       node.start, node.count);
}

}  // namespace

std::string label(std::span<const Node> nodes, int index) {
  const std::string& name = nodes[index].name;
  return name.empty() ? fmt::format("node {}", index) : fmt::format("node {} ({})", index, name);
}

std::vector<int> check_and_count_readers(std::span<const Node> nodes) {
  if (nodes.size() > kMaxNodes) fail("nodes: expected at most {}, got {}", kMaxNodes, nodes.size());
  std::vector<int> readers(nodes.size());
  for (int index = 0; index < std::ssize(nodes); ++index) {
    check_edges(nodes, index);
    check_shapes(nodes, index);
    for (const int input : nodes[index].inputs) ++readers[input];
  }
  return readers;
}

}  // namespace moefuse::graph
