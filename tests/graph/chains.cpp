#include "graph/chains.h"

#include <limits>

#include "graph/shapes.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

Dims with_width(Dims shape, std::int64_t width) {
  shape[shape.rank() - 1] = width;
  return shape;
}

int add_score(Builder& graph, int logits, Score score) {
  if (score == Score::kSqrtSoftplus) {
    logits = graph.map({.op = Op::kSoftplus, .inputs = {logits}, .name = "softplus"});
  }
  const Op op = score == Score::kSoftmax   ? Op::kSoftmax
                : score == Score::kSigmoid ? Op::kSigmoid
                                           : Op::kSqrt;
  return graph.map({.op = op, .inputs = {logits}, .name = "scores"});
}

// ggml sorts the whole row and views its first columns.
int add_top_k(Builder& graph, int keys, std::int64_t k, Style style) {
  const Dims shape = graph.shape(keys);
  const std::int64_t count = style == Style::kGgml ? graph::width_of(shape) : k;
  const int sort = graph.add({.op = Op::kTopK, .inputs = {keys}, .count = count, .name = "sort"},
                             with_width(shape, count), DType::kI32);
  return style == Style::kGgml ? graph.slice(sort, -1, 0, k) : sort;
}

int add_sum(Builder& graph, int values, const Dims& shape) {
  return graph.add({.op = Op::kSum, .inputs = {values}, .name = "sum"}, shape);
}

int add_ggml_groups(Builder& graph, int keys, const Routing& routing) {
  const std::int64_t t = graph.shape(keys)[0];
  const std::int64_t groups = routing.num_groups;
  const std::int64_t size = routing.num_experts / groups;
  const int grouped = graph.reshape(keys, {t, groups, size});
  const int rows = graph.reshape(grouped, {t, groups, size, 1});
  int best = add_top_k(graph, grouped, routing.group_top, Style::kGgml);
  best = graph.add({.op = Op::kGather, .inputs = {rows, best}, .axis = -2},
                   {t, groups, routing.group_top, 1});
  best = add_sum(graph, graph.reshape(best, {t, groups, routing.group_top}), {t, groups, 1});
  const int ids =
      add_top_k(graph, graph.reshape(best, {t, groups}), routing.top_groups, Style::kGgml);
  const int kept = graph.add({.op = Op::kGather, .inputs = {grouped, ids}, .axis = -2},
                             {t, routing.top_groups, size});
  const int fill =
      graph.map({.op = Op::kFill, .inputs = {grouped}, .offset = -kInfinity, .name = "mask"});
  const int masked = graph.map({.op = Op::kScatter, .inputs = {fill, ids, kept}, .axis = -2});
  return graph.reshape(masked, {t, routing.num_experts});
}

int add_torch_groups(Builder& graph, int keys, const Routing& routing) {
  const std::int64_t t = graph.shape(keys)[0];
  const std::int64_t groups = routing.num_groups;
  const std::int64_t size = routing.num_experts / groups;
  const int grouped = graph.reshape(keys, {t, groups, size});
  int best = add_top_k(graph, grouped, routing.group_top, Style::kTorch);
  best = graph.add({Op::kGather, {grouped, best}}, {t, groups, routing.group_top});
  if (routing.group_top > 1) best = add_sum(graph, best, {t, groups});
  const int ids =
      add_top_k(graph, graph.reshape(best, {t, groups}), routing.top_groups, Style::kTorch);
  int mask = graph.add({Op::kFill}, {t, groups});
  mask = graph.map({.op = Op::kScatter, .inputs = {mask, ids}, .offset = 1});
  mask = graph.map({Op::kCopy, {graph.expand(graph.reshape(mask, {t, groups, 1}), -1, size)}});
  mask = graph.reshape(mask, {t, routing.num_experts});
  mask = graph.map({.op = Op::kCopy, .inputs = {mask}, .is_opaque = true});
  mask = graph.map({.op = Op::kIsZero, .inputs = {mask}, .is_opaque = true});
  return graph.map(
      {.op = Op::kMaskedFill, .inputs = {keys, mask}, .offset = -kInfinity, .name = "mask"});
}

int add_norm(Builder& graph, int weights, const Routing& routing) {
  int sum = add_sum(graph, weights, with_width(graph.shape(weights), 1));
  if (routing.norm_min > 0) {
    sum =
        graph.map({.op = Op::kClamp, .inputs = {sum}, .lower = routing.norm_min, .name = "floor"});
    // ggml's clamp works in place.
    graph.nodes[sum].value = graph.nodes[sum - 1].value;
  }
  if (routing.norm_eps > 0) {
    sum =
        graph.map({.op = Op::kAffine, .inputs = {sum}, .offset = routing.norm_eps, .name = "eps"});
  }
  return graph.map({.op = Op::kDiv, .inputs = {weights, sum}, .name = "divide"});
}

ChoiceNodes add_routing(Builder& graph, int logits, const RouterChain& chain,
                        const std::optional<Tensor>& bias) {
  const Routing& routing = chain.routing;
  const bool is_ggml = chain.style == Style::kGgml;
  const std::int64_t t = graph.shape(logits)[0];
  const Dims rows = {t, routing.top_k};
  const Dims gathered = is_ggml ? Dims{t, routing.top_k, 1} : rows;
  const auto as = [&](int node, const Dims& shape) {
    return is_ggml ? graph.reshape(node, shape) : node;
  };
  const int scores = chain.is_late ? logits : add_score(graph, logits, routing.score);
  const int table = as(scores, {t, routing.num_experts, 1});
  int keys = scores;
  if (bias) {
    const int row = graph.input(*bias, "selection_bias");
    keys = graph.add({.op = Op::kAdd,
                      .inputs = is_ggml ? std::vector{scores, row} : std::vector{row, scores},
                      .name = "keys"},
                     graph.shape(scores));
  }
  if (routing.num_groups > 1) {
    keys = (is_ggml ? add_ggml_groups : add_torch_groups)(graph, keys, routing);
  }
  const int ids = add_top_k(graph, keys, routing.top_k, chain.style);
  graph.nodes[ids].name = "ids";
  int weights = graph.add(
      {.op = Op::kGather, .inputs = {table, ids}, .axis = is_ggml ? -2 : 1, .name = "gather"},
      gathered);
  if (chain.is_late) weights = as(add_score(graph, as(weights, rows), routing.score), gathered);
  if (routing.normalize) weights = as(add_norm(graph, as(weights, rows), routing), gathered);
  if (routing.scale != 1) {
    weights = graph.map(
        {.op = Op::kAffine, .inputs = {weights}, .factor = routing.scale, .name = "scale"});
  }
  return {ids, weights};
}

struct Matrices {
  Tensor weights;
  std::optional<Tensor> scale;
  std::optional<Tensor> bias;

  Matrices half(int which) const {
    const auto cut = [&](const Tensor& whole) {
      return whole.slice(1, which * whole.shape[1] / 2, (which + 1) * whole.shape[1] / 2);
    };
    return {cut(weights), scale ? std::optional(cut(*scale)) : std::nullopt,
            bias ? std::optional(cut(*bias)) : std::nullopt};
  }
};

// `x` is [T, 1 or k, K], and the result [T, k, N].
int add_projection(Builder& graph, int x, int ids, const Matrices& matrices, Style style) {
  const Dims out = {graph.shape(ids)[0], graph.shape(ids)[1], matrices.weights.shape[1]};
  const int weights = graph.input(matrices.weights, "matrices");
  if (style == Style::kGgml) {
    Node product{.op = Op::kMatMulId, .inputs = {weights, x, ids}, .name = "product"};
    if (matrices.scale) product.inputs.push_back(graph.input(*matrices.scale));
    const int result = graph.add(product, out);
    if (!matrices.bias) return result;
    return graph.map({Op::kAddId, {result, graph.input(*matrices.bias), ids}});
  }
  const std::int64_t slots = out[0] * out[1];
  const std::int64_t depth = matrices.weights.shape[2];
  if (graph.shape(x)[1] != out[1]) x = graph.map({Op::kCopy, {graph.expand(x, -2, out[1])}});
  const int flat = graph.reshape(ids, {slots});
  const int chosen =
      graph.add({.op = Op::kGather, .inputs = {weights, flat}, .axis = 0}, {slots, out[2], depth});
  int result = graph.add({.op = Op::kMatVec,
                          .inputs = {chosen, graph.reshape(x, {slots, depth, 1})},
                          .name = "product"},
                         {slots, out[2], 1});
  if (matrices.bias) {
    const int bias =
        graph.add({.op = Op::kGather, .inputs = {graph.input(*matrices.bias), flat}, .axis = 0},
                  {slots, out[2]});
    result = graph.map({Op::kAdd, {graph.reshape(result, {slots, out[2]}), bias}});
  }
  return graph.reshape(result, out);
}

}  // namespace

ChoiceNodes add_routing(Builder& graph, int logits, const RouterChain& chain) {
  const Tensor bias = random_normal(DType::kF32, {chain.routing.num_experts}, 7, 0.3);
  return add_routing(graph, logits, chain, chain.has_bias ? std::optional(bias) : std::nullopt);
}

int add_activation(Builder& graph, int gate, int up, const Activation& activation, Style style) {
  if (activation.kind == ActivationKind::kGeGlu) return graph.map({Op::kGeGlu, {gate, up}});
  if (activation.kind == ActivationKind::kGeGluTanh) return graph.map({Op::kGeGluTanh, {gate, up}});
  if (activation.kind == ActivationKind::kRelu2) {
    return graph.map({Op::kSquare, {graph.map({.op = Op::kRelu, .inputs = {up}, .name = "relu"})}});
  }
  const float limit = activation.clamp.value_or(kInfinity);
  const auto clamp = [&](int node, float lower) {
    if (!activation.clamp) return node;
    return graph.map(
        {.op = Op::kClamp, .inputs = {node}, .lower = lower, .upper = limit, .name = "limit"});
  };
  const bool is_plain = activation.alpha == 1 && activation.up_bias == 0;
  if (style == Style::kGgml && !activation.clamp_after) {
    // Only gpt-oss's op has a limit of its own.
    if (is_plain) return graph.map({Op::kSwiGlu, {clamp(gate, -kInfinity), clamp(up, -limit)}});
    return graph.map({.op = Op::kSwiGlu,
                      .inputs = {gate, up},
                      .factor = activation.alpha,
                      .offset = activation.up_bias,
                      .upper = limit});
  }
  if (!activation.clamp_after) gate = clamp(gate, -kInfinity);
  if (activation.alpha == 1) {
    gate = graph.map({Op::kSilu, {gate}});
  } else {
    const int scaled = graph.map({.op = Op::kAffine, .inputs = {gate}, .factor = activation.alpha});
    gate = graph.map({Op::kMul, {gate, graph.map({Op::kSigmoid, {scaled}})}});
  }
  if (activation.clamp_after) gate = clamp(gate, -kInfinity);
  up = clamp(up, -limit);
  if (activation.up_bias == 0) return graph.map({Op::kMul, {gate, up}});
  up = graph.map({.op = Op::kAffine, .inputs = {up}, .offset = activation.up_bias});
  return graph.map({Op::kMul, {up, gate}});
}

int add_reduce(Builder& graph, int values, int weights, Style style) {
  const Dims shape = graph.shape(values);
  const Dims out = {shape[0], shape[2]};
  const Dims column = {shape[0], shape[1], 1};
  if (graph.shape(weights) != column) weights = graph.reshape(weights, column);
  const int product = graph.map({.op = Op::kMul, .inputs = {values, weights}, .name = "weighted"});
  if (style == Style::kTorch) {
    return graph.add({.op = Op::kSum, .inputs = {product}, .axis = 1, .name = "out"}, out);
  }
  for (std::int64_t slot = 0; slot < shape[1]; ++slot) {
    Tensor& view = graph.nodes[graph.slice(product, -2, slot, 1)].value;
    view = graph::reshaped(view, out).value();
  }
  int sum = product + 1;
  if (shape[1] == 1) return graph.map({.op = Op::kCopy, .inputs = {sum}, .name = "out"});
  for (int slot = 1; slot < shape[1]; ++slot) {
    sum = graph.map({.op = Op::kAdd, .inputs = {sum, product + 1 + slot}, .name = "out"});
  }
  return sum;
}

int add_experts(Builder& graph, int x, ChoiceNodes choice, const ExpertsSpec& spec, Style style,
                bool is_merged) {
  const Matrices first = {spec.gate_up, spec.gate_up_scale, spec.gate_up_bias};
  const std::int64_t inner = spec.expert_width();
  x = graph.reshape(x, {graph.shape(x)[0], 1, spec.hidden_width()});
  const bool has_gate = spec.activation.has_gate();
  is_merged &= has_gate;
  int gate = add_projection(graph, x, choice.ids, is_merged ? first : first.half(0), style);
  int up = gate;
  if (is_merged) {
    up = graph.slice(gate, -1, inner, inner);
    gate = graph.slice(gate, -1, 0, inner);
  } else if (has_gate) {
    up = add_projection(graph, x, choice.ids, first.half(1), style);
  }
  const int hidden = add_activation(graph, gate, up, spec.activation, style);
  const int values = add_projection(graph, hidden, choice.ids,
                                    {spec.down, spec.down_scale, spec.down_bias}, style);
  return add_reduce(graph, values, choice.weights, style);
}

int add_layer(Builder& graph, int x, const LayerSpec& spec, Style style, bool is_merged) {
  Node linear{.op = Op::kLinear, .inputs = {x, graph.input(spec.router_weight)}, .name = "logits"};
  const int bias = spec.logit_bias ? graph.input(*spec.logit_bias) : -1;
  if (bias >= 0 && style == Style::kTorch) linear.inputs.push_back(bias);
  int logits = graph.add(linear, {graph.shape(x)[0], spec.routing.num_experts});
  if (bias >= 0 && style == Style::kGgml) logits = graph.map({Op::kAdd, {logits, bias}});
  const ChoiceNodes choice = add_routing(graph, logits, {style, spec.routing}, spec.selection_bias);
  return add_experts(graph, x, choice, spec.experts, style, is_merged);
}

}  // namespace moefuse::test
