// routing = score [bias] [groups] top-k gather [norm] [scale]
//         | top-k gather score [norm] [scale]
#include <algorithm>
#include <limits>

#include "graph/grammar.h"

namespace moefuse::graph {
namespace {

// From here up, softplus(x) is x to FP32's precision.
constexpr float kSoftplusIsLinear = 15.0F;

// A size that is too large for a spec stays too large.
int to_int(std::int64_t size) {
  return static_cast<int>(std::min<std::int64_t>(size, std::numeric_limits<int>::max()));
}

// The best `count` of each row of `among` keys.
struct Ranking {
  int ids;
  int keys_edge;
  std::int64_t among;
  std::int64_t count;
};

// Top-k, or the first columns of a sort.
std::optional<Ranking> parse_ranking(Match& match, int ids) {
  const int sort = match.is(ids, Op::kSlice) ? match.input(ids, 0) : ids;
  if (!match.is(sort, Op::kTopK)) return std::nullopt;
  const std::int64_t sorted = match.keep(sort).count;
  match.require(match.split(sort).axis == -1, Rule::kConstant, sort, "top-k along the last axis");
  if (ids != sort) {
    match.require(match.keep(ids).start == 0 && match.is_along_rows(ids, sorted), Rule::kConstant,
                  ids, "the first columns of the sort");
  }
  return Ranking{ids, match.edge(sort, 0), match.split(sort).extent, match.node(ids).count};
}

// A gather of the entries that a ranking chose.
std::optional<Ranking> parse_gather(Match& match, int gather) {
  if (!match.is(gather, Op::kGather)) return std::nullopt;
  const std::optional<Ranking> ranking = parse_ranking(match, match.input(gather, 1));
  if (!ranking) return std::nullopt;
  match.keep(gather);
  const Split rows = match.split(gather);
  match.require(rows.extent == ranking->among && rows.inner == 1, Rule::kConstant, gather,
                "a gather along the axis that was ranked");
  return ranking;
}

struct Scored {
  int last;
  int input_edge;
};

std::optional<Scored> parse_score(Match& match, int last) {
  Score& score = match.group.routing.score;
  int first = last;
  if (match.is(last, Op::kSoftmax)) {
    score = Score::kSoftmax;
    match.require(match.node(last).factor == 1.0F, Rule::kConstant, last, "a softmax of scale 1");
    match.require(!match.has_edge(last, 1), Rule::kEdge, last, "a softmax without a mask");
  } else if (match.is(last, Op::kSigmoid)) {
    score = Score::kSigmoid;
  } else if (match.is(last, Op::kSqrt) && match.is(match.input(last, 0), Op::kSoftplus)) {
    score = Score::kSqrtSoftplus;
    first = match.input(last, 0);
    const Node& softplus = match.keep(first);
    match.require(softplus.factor == 1.0F && softplus.upper >= kSoftplusIsLinear, Rule::kConstant,
                  first, "a softplus with beta 1 and a threshold of 15 or more");
  } else {
    return std::nullopt;
  }
  match.keep(last);
  return Scored{last, match.edge(first, 0)};
}

void require_softmax_over(Match& match, const Scored& scored, std::int64_t width) {
  match.require(!match.is(scored.last, Op::kSoftmax) || match.is_along_rows(scored.last, width),
                Rule::kConstant, scored.last, "a softmax over each token's experts");
}

// Sum, [lower clamp], [added constant], divide. Returns the sum.
std::optional<int> parse_norm(Match& match, int divide) {
  Routing& routing = match.group.routing;
  int at = match.input(divide, 1);
  if (match.is(at, Op::kAffine)) {
    const Node& shift = match.keep(at);
    match.require(shift.factor == 1.0F && shift.offset >= 0.0F, Rule::kConstant, at,
                  "a denominator with factor 1 and an added constant from 0 up");
    routing.norm_eps = shift.offset;
    at = match.input(at, 0);
  }
  if (match.is(at, Op::kClamp)) {
    const Node& clamp = match.keep(at);
    match.require(clamp.upper == kInfinity, Rule::kConstant, at,
                  "a denominator with no upper bound");
    routing.norm_min = std::max(clamp.lower, 0.0F);
    at = match.input(at, 0);
  }
  if (!match.is(at, Op::kSum)) return std::nullopt;
  match.keep(at);
  match.keep(divide);
  match.require(match.input(at, 0) == match.input(divide, 0), Rule::kEdge, at,
                "the sum of the weights that it divides");
  routing.normalize = true;
  return at;
}

// What both spellings of a group limit come to.
struct Mask {
  int keys;
  int group_ids;
  std::int64_t groups;
  std::int64_t group_size;
};

// ggml's: the kept groups' rows are copied into a tensor of -inf.
std::optional<Mask> parse_copied_groups(Match& match, int scatter) {
  if (!match.has_edge(scatter, 2)) return std::nullopt;
  const int fill = match.input(scatter, 0);
  const int rows = match.input(scatter, 2);
  if (!match.is(fill, Op::kFill) || !match.is(rows, Op::kGather)) return std::nullopt;
  match.keep(scatter);
  match.keep(rows);
  match.require(match.keep(fill).offset == -kInfinity, Rule::kConstant, fill,
                "-inf for the other groups");
  const Split to = match.split(scatter);
  const Split from = match.split(rows);
  match.require(match.input(rows, 1) == match.input(scatter, 1) && to.extent == from.extent &&
                    to.inner == from.inner,
                Rule::kEdge, scatter, "each kept group to go back where it came from");
  return Mask{match.input(rows, 0), match.input(scatter, 1), to.extent, to.inner};
}

// Zeros and ones come through a cast to any dtype.
int behind_casts(Match& match, int at) {
  for (; match.is(at, Op::kCopy); at = match.input(at, 0)) match.keep(at);
  return at;
}

// PyTorch's: ones are scattered into zeros, spread over each group, and negated.
std::optional<Mask> parse_masked_groups(Match& match, int masked) {
  const int negated = behind_casts(match, match.input(masked, 1));
  if (!match.is(negated, Op::kIsZero)) return std::nullopt;
  match.keep(negated);
  int scatter = behind_casts(match, match.input(negated, 0));
  int spread = masked;
  if (match.is(scatter, Op::kExpand)) {
    spread = scatter;
    match.keep(spread);
    match.require(match.is_elementwise(masked) &&
                      is_collapsed(match.shape(match.edge(spread, 0)), match.shape(spread), -1),
                  Rule::kEdge, spread, "a group's flag to cover adjacent experts");
    scatter = behind_casts(match, match.input(spread, 0));
  } else {
    match.require(match.is_row_wise(masked, 1), Rule::kEdge, masked, "one flag for each group");
  }
  if (!match.is(scatter, Op::kScatter) || match.has_edge(scatter, 2)) return std::nullopt;
  const int zeros = match.input(scatter, 0);
  if (!match.is(zeros, Op::kFill)) return std::nullopt;
  match.require(match.keep(masked).offset == -kInfinity, Rule::kConstant, masked,
                "-inf for the other groups");
  match.require(match.keep(zeros).offset == 0.0F && match.keep(scatter).offset == 1.0F &&
                    match.split(scatter).axis == -1,
                Rule::kConstant, scatter, "ones scattered into rows of zeros");
  return Mask{match.input(masked, 0), match.input(scatter, 1), match.split(scatter).extent,
              width_of(match.shape(spread))};
}

// Groups are ranked by the sum of their best keys, or by the best alone.
bool parse_group_choice(Match& match, const Mask& mask, std::int64_t experts) {
  const std::optional<Ranking> groups = parse_ranking(match, mask.group_ids);
  if (!groups) return false;
  const int total = match.origin(groups->keys_edge);
  const bool is_sum = match.is(total, Op::kSum);
  const int gather = is_sum ? match.input(total, 0) : total;
  const std::optional<Ranking> best = parse_gather(match, gather);
  if (!best) return false;
  match.keep(total);
  match.require(is_sum ? match.is_along_rows(total, best->count) : best->count == 1,
                Rule::kConstant, total, "the sum of each group's best keys");
  match.require(match.input(gather, 0) == mask.keys && match.origin(best->keys_edge) == mask.keys,
                Rule::kEdge, gather, "groups to be ranked by the keys that they mask");
  match.require(groups->among == mask.groups && best->among == mask.group_size &&
                    mask.groups * mask.group_size == experts,
                Rule::kEdge, groups->ids, "one division of the experts into groups");
  Routing& routing = match.group.routing;
  routing.num_groups = to_int(mask.groups);
  routing.top_groups = to_int(groups->count);
  routing.group_top = to_int(best->count);
  return true;
}

// From the keys of the final top-k back to the scores.
void parse_keys(Match& match, const Ranking& ranking, const Scored& scores) {
  // Every score rises with its logit.
  if (match.source(ranking.keys_edge) == match.source(scores.input_edge)) return;
  int keys = match.origin(ranking.keys_edge);
  if (match.is(keys, Op::kScatter) || match.is(keys, Op::kMaskedFill)) {
    const std::optional<Mask> mask = match.is(keys, Op::kScatter)
                                         ? parse_copied_groups(match, keys)
                                         : parse_masked_groups(match, keys);
    match.require(mask && parse_group_choice(match, *mask, ranking.among), Rule::kEdge, keys,
                  "a mask that keeps the best groups");
    if (mask) keys = mask->keys;
  }
  if (match.is(keys, Op::kAdd)) {
    const int side = match.input(keys, 0) == scores.last ? 1 : 0;
    match.keep(keys);
    match.require(match.is_column_wise(keys, side, ranking.among), Rule::kEdge, keys,
                  "a selection bias with one value for each expert");
    // Not its source: the library takes this bias in FP32 alone.
    match.read("selection_bias", match.edge(keys, side), {ranking.among});
    keys = match.input(keys, 1 - side);
  }
  match.require(keys == scores.last, Rule::kEdge, ranking.ids,
                "the experts to be ranked by the scores that are gathered");
}

// A softmax of the chosen logits is the normalised softmax of them all. Its sum is 1, so a norm
// after it is a constant.
void fold_late_softmax(Routing& routing) {
  if (routing.normalize) routing.scale /= std::max(routing.norm_min, 1.0F) + routing.norm_eps;
  routing.normalize = true;
  routing.norm_min = routing.norm_eps = 0.0F;
}

// Weights that carry the selection bias are a known mistake, and worth a reason.
std::optional<Scored> parse_gathered_scores(Match& match, int gather) {
  const int from = match.input(gather, 0);
  if (!match.is(from, Op::kAdd)) return parse_score(match, from);
  match.require(false, Rule::kEdge, gather, "a gather from the scores without their bias");
  const std::optional<Scored> first = parse_score(match, match.input(from, 0));
  return first ? first : parse_score(match, match.input(from, 1));
}

}  // namespace

std::optional<Routed> parse_routing(Match& match, int last) {
  Routing& routing = match.group.routing;
  int at = last;
  if (match.is(at, Op::kAffine)) {
    routing.scale = match.keep(at).factor;
    match.require(match.node(at).offset == 0.0F, Rule::kConstant, at, "a scale that adds nothing");
    at = match.input(at, 0);
  }
  const int divide = at;
  std::optional<int> sum;
  if (match.is(divide, Op::kDiv)) {
    sum = parse_norm(match, divide);
    if (!sum) return std::nullopt;
    at = match.input(divide, 0);
  }
  const std::optional<Scored> late = parse_score(match, at);
  const int gather = late ? match.origin(late->input_edge) : at;
  const std::optional<Ranking> ranking = parse_gather(match, gather);
  if (!ranking) return std::nullopt;
  routing.num_experts = to_int(ranking->among);
  routing.top_k = to_int(ranking->count);
  if (sum) {
    match.require(match.is_along_rows(*sum, ranking->count), Rule::kConstant, *sum,
                  "a sum over each token's weights");
    match.require(match.is_row_wise(divide, 1) && width_of(match.shape(divide)) == ranking->count,
                  Rule::kEdge, divide, "each token's weights to be divided by their own sum");
  }
  if (late) {
    require_softmax_over(match, *late, ranking->count);
    match.require(match.source(ranking->keys_edge) == match.source(match.edge(gather, 0)),
                  Rule::kEdge, gather, "the logits that were ranked");
    if (routing.score == Score::kSoftmax) fold_late_softmax(routing);
    return Routed{ranking->ids, match.edge(gather, 0)};
  }
  const std::optional<Scored> scores = parse_gathered_scores(match, gather);
  if (!scores) return std::nullopt;
  require_softmax_over(match, *scores, ranking->among);
  parse_keys(match, *ranking, *scores);
  return Routed{ranking->ids, scores->input_edge};
}

bool match_routing(Match& match, int last) {
  const std::optional<Routed> routed = parse_routing(match, last);
  if (!routed) return false;
  const Routing& routing = match.group.routing;
  const std::int64_t tokens = match.split(routed->ids).outer;
  match.anchor = routed->ids;
  match.read("logits", match.source(routed->logits_edge), {tokens, routing.num_experts});
  match.write("ids", routed->ids, {tokens, routing.top_k});
  match.write("weights", last, {tokens, routing.top_k});
  return true;
}

}  // namespace moefuse::graph
