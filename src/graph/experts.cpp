// experts    = (two projections | one projection and two slices | one projection, if there is no
//              gate) activation projection reduce
// projection = a product with each slot's expert [+ that expert's bias]
// layer      = linear [+ logit bias] routing experts
#include "graph/grammar.h"

namespace moefuse::graph {
namespace {

struct Roles {
  std::string_view weights;
  std::string_view scale;
  std::string_view bias;
};

constexpr Roles kGateUp = {"gate_up", "gate_up_scale", "gate_up_bias"};
constexpr Roles kGate = {"gate", "gate_scale", "gate_bias"};
constexpr Roles kUp = {"up", "up_scale", "up_bias"};
constexpr Roles kDown = {"down", "down_scale", "down_bias"};

struct Projection {
  int product;
  int ids;
  std::int64_t experts;
  std::int64_t rows;
  std::int64_t depth;
};

struct ExpertsEnds {
  Reduced sum;
  int x;
  int ids;
  std::int64_t experts;
};

Dims last_three(const Dims& shape) {
  return {size_at(shape, -3), size_at(shape, -2), size_at(shape, -1)};
}

// A table with an entry for each expert, and the ids that look it up.
struct Lookup {
  int table_edge;
  int ids;
};

Lookup parse_lookup(Match& match, int gather, int axis) {
  match.keep(gather);
  const Split table = match.split(gather);
  match.require(table.outer == 1 && table.axis == axis, Rule::kConstant, gather,
                "a lookup by expert");
  return {match.edge(gather, 0), match.source(match.edge(gather, 1))};
}

// Moves `at` past the experts' bias, if there is one.
std::optional<Lookup> parse_bias(Match& match, int& at) {
  const int add = at;
  if (match.is(add, Op::kAddId)) {
    at = match.input(add, 0);
    return Lookup{match.keep(add).inputs[1], match.source(match.edge(add, 2))};
  }
  const std::optional<int> side = match.side_with(add, Op::kAdd, Op::kGather);
  if (!side) return std::nullopt;
  match.keep(add);
  match.require(match.is_elementwise(add), Rule::kEdge, add, "one bias for each slot");
  at = match.input(add, 1 - *side);
  return parse_lookup(match, match.input(add, *side), -2);
}

std::optional<Projection> parse_projection(Match& match, int at, const Roles& roles) {
  const std::optional<Lookup> bias = parse_bias(match, at);
  Lookup weights{};
  if (match.is(at, Op::kMatMulId)) {
    weights = {match.edge(at, 0), match.source(match.edge(at, 2))};
  } else if (match.is(at, Op::kMatVec) && match.is(match.input(at, 0), Op::kGather)) {
    weights = parse_lookup(match, match.input(at, 0), -3);
    const Dims& table = match.shape(weights.table_edge);
    const Dims& matrices = match.shape(match.edge(at, 0));
    match.require(
        width_of(table) == width_of(matrices) && size_at(table, -2) == size_at(matrices, -2),
        Rule::kEdge, at, "one whole matrix for each slot");
  } else {
    return std::nullopt;
  }
  match.keep(at);
  const Dims shape = last_three(match.shape(weights.table_edge));
  match.read(roles.weights, match.source(weights.table_edge), shape);
  if (match.has_edge(at, 3)) {
    match.read(roles.scale, match.edge(at, 3), last_three(match.shape(match.edge(at, 3))));
  }
  if (bias) {
    match.require(bias->ids == weights.ids && width_of(match.shape(bias->table_edge)) == shape[1],
                  Rule::kEdge, at, "the bias of the expert that was multiplied");
    match.read(roles.bias, match.source(bias->table_edge), {shape[0], shape[1]});
  }
  const int packing = values_per_element(match.node(weights.table_edge).value.dtype);
  return Projection{at, weights.ids, shape[0], shape[1], shape[2] * packing};
}

// The hidden states, which every slot of a token must get.
int parse_tokens(Match& match, const Projection& projection, const Reduced& sum) {
  const int edge = match.edge(projection.product, 1);
  const int repeat = match.origin(edge);
  if (!match.is(repeat, Op::kExpand)) {
    const bool is_broadcast = match.is(projection.product, Op::kMatMulId) &&
                              size_at(match.shape(edge), -2) == 1 &&
                              width_of(match.shape(match.edge(projection.product, 2))) == sum.slots;
    match.require(is_broadcast || sum.slots == 1, Rule::kEdge, projection.product,
                  "one input for all of a token's slots");
    return match.source(edge);
  }
  const Dims& shape = match.keep(repeat).value.shape;
  match.require(is_collapsed(match.shape(match.edge(repeat, 0)), shape, -2) &&
                    size_at(shape, -2) == sum.slots && width_of(shape) == sum.width,
                Rule::kEdge, repeat, "each token to be repeated for its slots");
  return match.source(match.edge(repeat, 0));
}

bool is_half(const Match& match, int slice, std::int64_t start, std::int64_t width) {
  return match.is_along_rows(slice, 2 * width) && match.node(slice).start == start &&
         match.node(slice).count == width;
}

std::optional<ExpertsEnds> parse_experts(Match& match, int last) {
  const std::optional<Reduced> sum = parse_reduce(match, last);
  if (!sum) return std::nullopt;
  const std::optional<Projection> down =
      parse_projection(match, match.origin(sum->values_edge), kDown);
  if (!down) return std::nullopt;
  const std::optional<Activated> halves =
      parse_expert_activation(match, match.input(down->product, 1));
  if (!halves) return std::nullopt;

  const int gate_end = match.origin(halves->gate_edge);
  const int up_end = match.origin(halves->up_edge);
  const bool has_gate = match.group.activation.has_gate();
  const bool is_merged = has_gate && match.is(gate_end, Op::kSlice) && match.is(up_end, Op::kSlice);
  const bool is_apart = has_gate && !is_merged;
  const std::optional<Projection> gate = parse_projection(
      match, is_merged ? match.input(gate_end, 0) : gate_end, is_apart ? kGate : kGateUp);
  const std::optional<Projection> up = is_apart ? parse_projection(match, up_end, kUp) : gate;
  if (!gate || !up) return std::nullopt;
  const std::int64_t inner = down->depth;
  if (is_merged) {
    match.keep(gate_end);
    match.keep(up_end);
    match.require(match.input(up_end, 0) == match.input(gate_end, 0), Rule::kEdge, up_end,
                  "gate and up from one projection");
    match.require(is_half(match, gate_end, 0, inner) && is_half(match, up_end, inner, inner),
                  Rule::kConstant, gate_end, "the gate in the first half, and up in the second");
  }
  const int x = parse_tokens(match, *gate, *sum);
  match.require(!is_apart || parse_tokens(match, *up, *sum) == x, Rule::kEdge, up->product,
                "the input of the gate projection");
  for (const Projection& first : {*gate, *up}) {
    match.require(first.ids == down->ids, Rule::kEdge, first.product,
                  "the ids of the down projection");
    match.require(first.rows == (is_merged ? 2 : 1) * inner && first.depth == sum->width &&
                      down->rows == sum->width,
                  Rule::kEdge, first.product, "projections from H to I and back");
  }
  match.read("x", x, {sum->tokens, sum->width});
  return ExpertsEnds{*sum, x, down->ids, down->experts};
}

bool parse_logits(Match& match, int at, const ExpertsEnds& experts) {
  const std::optional<int> side = match.side_with(at, Op::kAdd, Op::kLinear);
  const int linear = side ? match.input(at, *side) : at;
  if (!match.is(linear, Op::kLinear)) return false;
  match.keep(linear);
  match.require(match.source(match.edge(linear, 0)) == experts.x &&
                    width_of(match.shape(match.edge(linear, 0))) == experts.sum.width,
                Rule::kEdge, linear, "the router to read the experts' input");
  match.read("router_weight", match.source(match.edge(linear, 1)),
             {experts.experts, experts.sum.width});
  std::optional<int> bias_edge;
  if (match.has_edge(linear, 2)) bias_edge = match.edge(linear, 2);
  if (side) {
    match.keep(at);
    match.require(!bias_edge && match.is_column_wise(at, 1 - *side, experts.experts), Rule::kEdge,
                  at, "one logit bias for each expert");
    bias_edge = match.edge(at, 1 - *side);
  }
  if (!bias_edge) return true;
  match.require(width_of(match.shape(*bias_edge)) == experts.experts, Rule::kEdge, linear,
                "one logit bias for each expert");
  match.read("logit_bias", match.source(*bias_edge), {experts.experts});
  return true;
}

}  // namespace

bool match_experts(Match& match, int last) {
  const std::optional<ExpertsEnds> experts = parse_experts(match, last);
  if (!experts) return false;
  const Dims shape = {experts->sum.tokens, experts->sum.slots};
  match.read("ids", experts->ids, shape);
  match.read("weights", match.source(experts->sum.weights_edge), shape);
  return true;
}

bool match_layer(Match& match, int last) {
  const std::optional<ExpertsEnds> experts = parse_experts(match, last);
  if (!experts) return false;
  const std::optional<Routed> routed =
      parse_routing(match, match.origin(experts->sum.weights_edge));
  if (!routed) return false;
  int ids = match.origin(experts->ids);
  if (match.is(ids, Op::kClamp)) {
    const Node& clamp = match.keep(ids);
    match.require(clamp.lower <= 0.0F && clamp.upper >= static_cast<float>(experts->experts - 1),
                  Rule::kConstant, ids, "a clamp that leaves every id as it is");
    ids = match.input(ids, 0);
  }
  match.require(ids == routed->ids && match.group.routing.top_k == experts->sum.slots, Rule::kEdge,
                experts->ids, "the ids that go with the weights");
  return parse_logits(match, match.origin(routed->logits_edge), *experts);
}

}  // namespace moefuse::graph
