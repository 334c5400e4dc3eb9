#include "graph/match.h"

#include <fmt/core.h>

#include <utility>

namespace moefuse::graph {
namespace {

bool is_float(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

bool is_integer(DType dtype) { return dtype == DType::kI32 || dtype == DType::kI64; }

bool keeps_kind(const Node& from, const Node& to) {
  const DType a = from.value.dtype;
  const DType b = to.value.dtype;
  return !from.is_opaque && !to.is_opaque && from.value.device == to.value.device &&
         ((is_float(a) && is_float(b)) || (is_integer(a) && is_integer(b)));
}

}  // namespace

Match::Match(std::span<const Node> nodes) : nodes_(nodes), behind_(nodes.size()) {
  for (int index = 0; index < std::ssize(nodes); ++index) {
    const Node& to = nodes[index];
    behind_[index] = {index, index};
    if (to.op != Op::kReshape && to.op != Op::kCopy) continue;
    const Node& from = nodes[to.inputs[0]];
    if (to.op == Op::kCopy && !keeps_kind(from, to)) continue;
    behind_[index].origin = origin(to.inputs[0]);
    if (to.op == Op::kReshape || size_of(from.value.dtype) < size_of(to.value.dtype)) {
      behind_[index].source = source(to.inputs[0]);
    }
  }
}

void Match::restart(Pattern pattern) {
  group.pattern = pattern;
  group.nodes.clear();
  group.inputs.clear();
  group.outputs.clear();
  group.routing = {};
  group.activation = {};
  kept_.clear();
  miss_.reset();
}

std::optional<int> Match::side_with(int reader, Op binary, Op op) const {
  if (!is(reader, binary)) return std::nullopt;
  for (const int side : {0, 1}) {
    if (is(input(reader, side), op)) return side;
  }
  return std::nullopt;
}

bool Match::is_along_rows(int index, std::int64_t width) const {
  const Split rows = split(index);
  return rows.axis == -1 && rows.extent == width;
}

bool Match::is_elementwise(int index) const {
  return shape(edge(index, 0)) == shape(index) && shape(edge(index, 1)) == shape(index);
}

bool Match::is_row_wise(int index, int which) const {
  return shape(edge(index, 1 - which)) == shape(index) &&
         is_collapsed(shape(edge(index, which)), shape(index), -1);
}

bool Match::is_column_wise(int index, int which, std::int64_t width) const {
  const Dims& row = shape(edge(index, which));
  return shape(edge(index, 1 - which)) == shape(index) && width_of(shape(index)) == width &&
         width_of(row) == width && elements_of(row) == width;
}

void Match::decline_for_lack(Rule rule, int index, std::string_view expected) {
  if (!miss_) decline(rule, index, "expected " + std::string(expected));
}

void Match::decline(Rule rule, int index, std::string reason) {
  if (!miss_) miss_ = {group.pattern, rule, index, std::move(reason)};
}

void Match::read(std::string_view role, int index, const Dims& shape) {
  group.inputs.push_back(bind(role, index, shape));
}

void Match::write(std::string_view role, int index, const Dims& shape) {
  group.outputs.push_back(bind(role, index, shape));
}

Operand Match::bind(std::string_view role, int index, const Dims& shape) {
  const Tensor& value = node(index).value;
  if (miss_) return {role, index};
  if (elements_of(value.shape) != elements_of(shape)) {
    decline(Rule::kEdge, index,
            fmt::format("{}: expected the elements of {}, got shape {}", role, to_string(shape),
                        to_string(value.shape)));
  } else if (node(index).is_opaque) {
    decline(Rule::kUnsupported, index,
            fmt::format("{}: expected one of the library's dtypes, got another", role));
  } else if (std::optional<Tensor> view = reshaped(value, shape)) {
    return {role, index, *std::move(view)};
  } else {
    decline(Rule::kLayout, index,
            fmt::format("{}: expected evenly spaced rows of adjacent elements, got shape {} with "
                        "strides {}",
                        role, to_string(value.shape), to_string(value.strides)));
  }
  return {role, index};
}

}  // namespace moefuse::graph
