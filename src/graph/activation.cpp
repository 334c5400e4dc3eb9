// activation = [clamp] swish(gate) * ([clamp] up [+ constant]), where the gate's clamp may come
//              before the swish or after it
// swish      = silu(g) | g * sigmoid([alpha *] g) | the gate of a SwiGLU op
// Between the experts' projections, it may also be a GeGLU op or square(relu(up)).

#include "graph/grammar.h"

namespace moefuse::graph {
namespace {

struct Bounds {
  float lower = -kInfinity;
  float upper = kInfinity;
};

// Moves `edge` past a clamp, if there is one.
Bounds parse_clamp(Match& match, int& edge) {
  const int at = match.origin(edge);
  if (!match.is(at, Op::kClamp)) return {};
  const Node& clamp = match.keep(at);
  edge = match.edge(at, 0);
  return {clamp.lower, clamp.upper};
}

// Returns the gate's edge, and keeps nothing unless it is a swish.
std::optional<int> parse_swish(Match& match, int at) {
  if (match.is(at, Op::kSilu)) return match.keep(at).inputs[0];
  const std::optional<int> side = match.side_with(at, Op::kMul, Op::kSigmoid);
  if (!side || !match.is_elementwise(at)) return std::nullopt;
  const int gate_edge = match.edge(at, 1 - *side);
  const int gate = match.source(gate_edge);
  const int sigmoid = match.input(at, *side);
  if (match.source(match.edge(sigmoid, 0)) != gate) {
    const int scaled = match.input(sigmoid, 0);
    if (!match.is(scaled, Op::kAffine) || match.source(match.edge(scaled, 0)) != gate) {
      return std::nullopt;
    }
    match.group.activation.alpha = match.keep(scaled).factor;
    match.require(match.node(scaled).offset == 0.0F, Rule::kConstant, scaled,
                  "a sigmoid of a multiple of the gate");
  }
  match.keep(sigmoid);
  match.keep(at);
  return gate_edge;
}

// The product as it is spelt out. `after` gets the bounds on the swish.
std::optional<Activated> parse_product(Match& match, int product, Extent extent, Bounds& after) {
  for (const int side : {0, 1}) {
    int swish_edge = match.edge(product, side);
    const int outer = match.origin(swish_edge);
    const bool is_clamped = extent == Extent::kLongest && match.is(outer, Op::kClamp);
    const std::optional<int> gate = parse_swish(match, is_clamped ? match.input(outer, 0) : outer);
    if (!gate) continue;
    if (is_clamped) after = parse_clamp(match, swish_edge);
    match.require(match.is_elementwise(product), Rule::kEdge, product, "gate and up of one shape");
    int up_edge = match.edge(product, 1 - side);
    const int shifted = match.origin(up_edge);
    if (extent == Extent::kLongest && match.is(shifted, Op::kAffine)) {
      match.group.activation.up_bias = match.keep(shifted).offset;
      match.require(match.node(shifted).factor == 1.0F, Rule::kConstant, shifted,
                    "an up bias with factor 1");
      up_edge = match.edge(shifted, 0);
    }
    return Activated{*gate, up_edge};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Activated> parse_activation(Match& match, int last, Extent extent) {
  Activation& activation = match.group.activation;
  std::optional<Activated> ends;
  Bounds after;
  if (match.is(last, Op::kSwiGlu)) {
    const Node& glu = match.node(last);
    activation.alpha = glu.factor;
    activation.up_bias = glu.offset;
    if (glu.upper != kInfinity) activation.clamp = glu.upper;
    ends = Activated{glu.inputs[0], glu.inputs[1]};
  } else if (match.is(last, Op::kMul)) {
    ends = parse_product(match, last, extent, after);
  }
  if (!ends) return std::nullopt;
  match.keep(last);
  if (extent == Extent::kBare || activation.clamp) return ends;

  activation.clamp_after = after.upper != kInfinity || after.lower != -kInfinity;
  const Bounds gate = activation.clamp_after ? after : parse_clamp(match, ends->gate_edge);
  const Bounds up = parse_clamp(match, ends->up_edge);
  match.require(gate.lower == -kInfinity && up.upper == gate.upper && up.lower == -gate.upper,
                Rule::kConstant, last, "one limit: above the gate, and on both sides of up");
  if (gate.upper != kInfinity) activation.clamp = gate.upper;
  return ends;
}

std::optional<Activated> parse_expert_activation(Match& match, int last) {
  ActivationKind& kind = match.group.activation.kind;
  if (match.is(last, Op::kGeGlu) || match.is(last, Op::kGeGluTanh)) {
    kind = match.is(last, Op::kGeGlu) ? ActivationKind::kGeGlu : ActivationKind::kGeGluTanh;
    match.keep(last);
    return Activated{match.edge(last, 0), match.edge(last, 1)};
  }
  if (match.is(last, Op::kSquare) && match.is(match.input(last, 0), Op::kRelu)) {
    kind = ActivationKind::kRelu2;
    match.keep(last);
    const int up_edge = match.keep(match.input(last, 0)).inputs[0];
    return Activated{up_edge, up_edge};
  }
  return parse_activation(match, last, Extent::kLongest);
}

namespace {

bool match_with(Match& match, int last, Extent extent) {
  const std::optional<Activated> ends = parse_activation(match, last, extent);
  if (!ends) return false;
  const Split rows = split_at(match.shape(last), -1);
  match.anchor = last;
  match.read("gate", match.source(ends->gate_edge), {rows.outer, rows.extent});
  match.read("up", match.source(ends->up_edge), {rows.outer, rows.extent});
  match.write("out", last, {rows.outer, rows.extent});
  return true;
}

}  // namespace

bool match_activation(Match& match, int last) { return match_with(match, last, Extent::kLongest); }

bool match_bare_activation(Match& match, int last) {
  return match_with(match, last, Extent::kBare);
}

}  // namespace moefuse::graph
