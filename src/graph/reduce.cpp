// reduce = values * weights, then a sum over the slots or k slices added from left to right, [cast]
#include "graph/grammar.h"

namespace moefuse::graph {
namespace {

// Returns one of the slices, whose input is the [T, k, H] product.
std::optional<int> parse_slices(Match& match, int last) {
  // The last term names the product, and how many terms there must be.
  const std::optional<int> side = match.side_with(last, Op::kAdd, Op::kSlice);
  const int sample = side ? match.input(last, *side) : last;
  if (!match.is(sample, Op::kSlice)) return std::nullopt;
  const int product = match.input(sample, 0);
  const Split slots = match.split(sample);
  const auto is_slot = [&](int at, std::int64_t slot) {
    if (!match.is(at, Op::kSlice) || match.input(at, 0) != product) return false;
    const Split own = match.split(at);
    return match.node(at).start == slot && match.node(at).count == 1 &&
           own.extent == slots.extent && own.inner == slots.inner;
  };
  int at = last;
  for (std::int64_t slot = slots.extent - 1; slot > 0; --slot) {
    const bool is_add = match.is(at, Op::kAdd) && match.is_elementwise(at);
    const int term = is_add && is_slot(match.input(at, 0), slot) ? 0 : 1;
    if (!is_add || !is_slot(match.input(at, term), slot)) {
      match.require(false, Rule::kEdge, at, "every slot to be added once, in order");
      return sample;
    }
    match.keep(at);
    match.keep(match.input(at, term));
    at = match.input(at, 1 - term);
  }
  match.require(is_slot(at, 0), Rule::kEdge, at, "the sum to start from the first slot");
  if (is_slot(at, 0)) match.keep(at);
  return sample;
}

}  // namespace

std::optional<Reduced> parse_reduce(Match& match, int last) {
  const int total = match.origin(last);
  const std::optional<int> reader = match.is(total, Op::kSum) ? total : parse_slices(match, total);
  if (!reader) return std::nullopt;
  const int product = match.input(*reader, 0);
  const Split slots = match.split(*reader);
  if (!match.is(product, Op::kMul) || slots.axis != -2) return std::nullopt;
  const int side = match.is_row_wise(product, 1) ? 1 : 0;
  if (!match.is_row_wise(product, side)) return std::nullopt;
  match.require(width_of(match.shape(product)) == slots.inner, Rule::kEdge, product,
                "one weight for each slot");
  for (const int kept : {last, total, product}) match.keep(kept);
  match.anchor = product;
  match.write("out", last, {slots.outer, slots.inner});
  return Reduced{match.edge(product, 1 - side), match.edge(product, side), slots.outer,
                 slots.extent, slots.inner};
}

bool match_reduce(Match& match, int last) {
  const std::optional<Reduced> sum = parse_reduce(match, last);
  if (!sum) return false;
  match.read("values", match.source(sum->values_edge), {sum->tokens, sum->slots, sum->width});
  match.read("weights", match.source(sum->weights_edge), {sum->tokens, sum->slots});
  return true;
}

}  // namespace moefuse::graph
