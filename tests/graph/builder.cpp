#include "graph/builder.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "graph/shapes.h"
#include "math/formats.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using Flat = std::vector<double>;

// Where element `index` of `shape` lies in `tensor`, which may be broadcast to it.
std::int64_t offset_of(const Tensor& tensor, const Dims& shape, std::int64_t index) {
  std::int64_t offset = 0;
  for (int axis = -1; axis >= -tensor.rank(); --axis) {
    const std::int64_t size = graph::size_at(shape, axis);
    offset +=
        index % size % graph::size_at(tensor.shape, axis) * graph::size_at(tensor.strides, axis);
    index /= size;
  }
  return offset;
}

Flat load(const Tensor& tensor, const Dims& shape) {
  Flat values(graph::elements_of(shape));
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const std::int64_t at = offset_of(tensor, shape, i);
    switch (tensor.dtype) {
      case DType::kF32:
        values[i] = static_cast<const float*>(tensor.data)[at];
        break;
      case DType::kBF16:
        values[i] = math::bf16_to_float(static_cast<const std::uint16_t*>(tensor.data)[at]);
        break;
      case DType::kF8E4M3:
        values[i] = math::e4m3_to_float(static_cast<const std::uint8_t*>(tensor.data)[at]);
        break;
      default:
        values[i] = static_cast<const std::int32_t*>(tensor.data)[at];
    }
  }
  return values;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double apply(const Node& node, double a, double b) {
  switch (node.op) {
    case Op::kCopy:
      return a;
    case Op::kFill:
      return node.offset;
    case Op::kAdd:
      return a + b;
    case Op::kMul:
      return a * b;
    case Op::kDiv:
      return a / b;
    case Op::kAffine:
      return node.factor * a + node.offset;
    case Op::kClamp:
      return std::clamp<double>(a, node.lower, node.upper);
    case Op::kSigmoid:
      return sigmoid(a);
    case Op::kSilu:
      return a * sigmoid(a);
    case Op::kSoftplus:
      return std::log1p(std::exp(node.factor * a)) / node.factor;
    case Op::kSqrt:
      return std::sqrt(a);
    case Op::kSwiGlu:
      a = std::min<double>(a, node.upper);
      return a * sigmoid(node.factor * a) *
             (std::clamp<double>(b, -node.upper, node.upper) + node.offset);
    case Op::kGeGlu:
      return a * (1 + std::erf(a / std::numbers::sqrt2)) / 2 * b;
    case Op::kGeGluTanh:
      return a * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a))) / 2 *
             b;
    case Op::kRelu:
      return std::max(a, 0.0);
    case Op::kSquare:
      return a * a;
    case Op::kIsZero:
      return a == 0 ? 1 : 0;
    case Op::kMaskedFill:
      return b != 0 ? node.offset : a;
    default:
      return 1;
  }
}

// Softmax, sum and top-k, which all work on one line of elements at a time.
Flat along_axis(const Node& node, const Flat& a, const graph::Split& split) {
  Flat out(node.value.num_elements());
  for (std::int64_t line = 0; line < split.outer * split.inner; ++line) {
    const auto at = [&](std::int64_t extent, std::int64_t i) {
      return (line / split.inner * extent + i) * split.inner + line % split.inner;
    };
    Flat values(split.extent);
    for (std::int64_t i = 0; i < split.extent; ++i) values[i] = a[at(split.extent, i)];
    if (node.op == Op::kTopK) {
      std::vector<int> order(split.extent);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int x, int y) { return values[x] > values[y]; });
      for (std::int64_t i = 0; i < node.count; ++i) out[at(node.count, i)] = order[i];
    } else if (node.op == Op::kSum) {
      out[line] = std::accumulate(values.begin(), values.end(), 0.0);
    } else {
      for (double& value : values) value = std::exp(node.factor * value);
      const double sum = std::accumulate(values.begin(), values.end(), 0.0);
      for (std::int64_t i = 0; i < split.extent; ++i) out[at(split.extent, i)] = values[i] / sum;
    }
  }
  return out;
}

// Gather and scatter.
Flat by_index(const Node& node, const std::vector<Flat>& in, const graph::Split& split) {
  Flat out = node.op == Op::kScatter ? in[0] : Flat(node.value.num_elements());
  for (std::int64_t i = 0; i < std::ssize(in[1]) * split.inner; ++i) {
    const std::int64_t entry = i / split.inner;
    const std::int64_t outer = entry / (std::ssize(in[1]) / split.outer);
    const auto at =
        (outer * split.extent + std::llround(in[1][entry])) * split.inner + i % split.inner;
    if (node.op == Op::kGather) {
      out[i] = in[0].at(at);
    } else {
      out.at(at) = in.size() == 3 ? in[2][i] : node.offset;
    }
  }
  return out;
}

Flat multiply(const Node& node, const std::vector<Flat>& in, const Dims& matrices) {
  const bool is_linear = node.op == Op::kLinear;
  const Flat& weights = in[is_linear ? 1 : 0];
  const Flat& x = in[is_linear ? 0 : 1];
  const std::int64_t rows = graph::size_at(matrices, -2);
  const std::int64_t depth = graph::width_of(matrices);
  Flat out(node.value.num_elements());
  for (std::int64_t i = 0; i < std::ssize(out); ++i) {
    const std::int64_t slot = i / rows;
    const std::int64_t vector = slot / (std::ssize(out) / rows / (std::ssize(x) / depth));
    const std::int64_t matrix = node.op == Op::kMatMulId ? std::llround(in[2][slot]) : slot;
    const std::int64_t row = (is_linear ? 0 : matrix * rows) + i % rows;
    for (std::int64_t j = 0; j < depth; ++j) {
      const std::int64_t block = row / kScaleBlock * (depth / kScaleBlock) + j / kScaleBlock;
      out[i] +=
          weights.at(row * depth + j) * x[vector * depth + j] * (in.size() == 4 ? in[3][block] : 1);
    }
    if (is_linear && in.size() == 3) out[i] += in[2][i % rows];
  }
  return out;
}

Flat evaluate(const std::vector<Node>& nodes, const Node& node) {
  std::vector<Flat> in;
  for (const int i : node.inputs) in.push_back(load(nodes[i].value, nodes[i].value.shape));
  const auto input = [&](int i) -> const Tensor& { return nodes[node.inputs[i]].value; };
  Flat out(node.value.num_elements());
  switch (node.op) {
    case Op::kSoftmax:
    case Op::kSum:
    case Op::kTopK:
      return along_axis(node, in[0], graph::split_at(input(0).shape, node.axis));
    case Op::kGather:
    case Op::kScatter:
      return by_index(node, in, graph::split_at(input(0).shape, node.axis));
    case Op::kLinear:
    case Op::kMatVec:
    case Op::kMatMulId:
      return multiply(node, in, input(node.op == Op::kLinear ? 1 : 0).shape);
    case Op::kAddId:
      for (std::int64_t i = 0, n = graph::width_of(input(1).shape); i < std::ssize(out); ++i) {
        out[i] = in[0][i] + in[1].at(std::llround(in[2][i / n]) * n + i % n);
      }
      return out;
    default:
      in.resize(2, out);
      for (int i = 0; i < std::ssize(node.inputs); ++i) in[i] = load(input(i), node.value.shape);
      for (std::size_t i = 0; i < out.size(); ++i) out[i] = apply(node, in[0][i], in[1][i]);
      return out;
  }
}

}  // namespace

bool is_computed(Op op) {
  return op != Op::kInput && op != Op::kReshape && op != Op::kSlice && op != Op::kExpand;
}

int Builder::push(Node node) {
  nodes.push_back(std::move(node));
  return static_cast<int>(nodes.size()) - 1;
}

int Builder::input(const Tensor& value, const std::string& name) {
  return push({.op = Op::kInput, .value = value.to(device_), .name = name});
}

int Builder::add(Node node, const Dims& shape, DType dtype) {
  node.value = poisoned(dtype, shape, device_);
  return push(std::move(node));
}

int Builder::map(Node node) {
  const Dims like = shape(node.inputs[0]);
  return add(std::move(node), like);
}

int Builder::reshape(int source, const Dims& shape) {
  return push({Op::kReshape, {source}, graph::reshaped(nodes[source].value, shape).value()});
}

int Builder::slice(int source, int axis, std::int64_t start, std::int64_t count) {
  const Tensor& whole = nodes[source].value;
  return push({.op = Op::kSlice,
               .inputs = {source},
               .value = whole.slice(whole.rank() + axis, start, start + count),
               .axis = axis,
               .start = start,
               .count = count});
}

int Builder::expand(int source, int axis, std::int64_t count) {
  Tensor view = nodes[source].value;
  view.shape[view.rank() + axis] = count;
  view.strides[view.rank() + axis] = 0;
  return push({Op::kExpand, {source}, view});
}

int Builder::find(std::string_view name) const {
  for (int node = static_cast<int>(nodes.size()) - 1; node >= 0; --node) {
    if (nodes[node].name == name) return node;
  }
  throw std::out_of_range("no node is named " + std::string(name));
}

void Builder::run(int node) const {
  const Tensor& value = nodes[node].value;
  if (!is_computed(nodes[node].op) || value.num_elements() == 0) return;
  copy(make_tensor(value.dtype, value.shape, evaluate(nodes, nodes[node])), value);
}

void Builder::run_unfused() const {
  poison();
  for (int node = 0; node < std::ssize(nodes); ++node) run(node);
}

void Builder::run_fused(const graph::Plan& plan) const {
  poison();
  const graph::CommandBuffers buffers(plan, graph::buffer_boundaries(plan, 1),
                                      [&](int node, Stream) { run(node); });
}

std::vector<double> Builder::read(int node) const { return load(nodes[node].value, shape(node)); }

void Builder::poison() const {
  for (const Node& node : nodes) {
    const Tensor& value = node.value;
    const auto is_here = [&](const Node& other) {
      return other.op == Op::kInput && other.value.data == value.data;
    };
    if (is_computed(node.op) && std::ranges::none_of(nodes, is_here)) {
      copy(poisoned(value.dtype, value.shape), value);
    }
  }
}

}  // namespace moefuse::test
