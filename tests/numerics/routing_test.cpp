// The router: on inputs whose right result is known, and on random ones against float64.
#include <fmt/core.h>

#include <cmath>

#include "reference/compare.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

constexpr double kWeightBound = 3e-6;
constexpr double kSmallestBoundedWeight = 1e-12;
constexpr std::array kScores = {Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus};

struct KnownRoute {
  std::string name;
  Routing routing;
  // Repeated to the length of the row.
  std::vector<double> logits;
  std::vector<double> bias;
  std::vector<std::int64_t> ids;
  // Left empty, they are not checked.
  std::vector<double> weights;
};

std::vector<KnownRoute> known_routes() {
  const Routing softmax{.num_experts = 4, .top_k = 2};
  const Routing sigmoid{.num_experts = 4, .top_k = 2, .score = Score::kSigmoid};
  const auto with = [](Routing routing, auto member, auto value) {
    routing.*member = value;
    return routing;
  };
  const Routing grouped = with(sigmoid, &Routing::num_groups, 2);
  const Routing normalised = with(sigmoid, &Routing::normalize, true);
  const Routing all_four = with(sigmoid, &Routing::top_k, 4);
  const std::vector<double> split_bias = {0.4, -0.4, 0.2, 0.2};
  const double ln2 = std::log(2.0);

  std::vector<KnownRoute> table = {
      {"LowerIdWinsATie",
       {.num_experts = 384, .top_k = 6},
       {1.5},
       {},
       {0, 1, 2, 3, 4, 5},
       std::vector(6, 1.0 / 384)},
      {"SignedZerosTie", sigmoid, {-0.0, 0.0}, {}, {0, 1}, {0.5, 0.5}},
      {"NanRanksBelowMinusInfinity", all_four, {kNan, -kInf, -1, kInf}, {}, {3, 2, 1, 0}, {}},
      {"SaturatedScoresRankByLogit", sigmoid, {30, 40, 60, 50}, {}, {2, 3}, {1, 1}},
      {"MaskedExpertIsNotAScoreOfZero", grouped, {0}, {-1, -1.25, -2, -2}, {0, 1}, {0.5, 0.5}},
      {"MaskedExpertRanksBelowNan", grouped, {kNan, kNan, 0, kNan}, {0}, {0, 1}, {}},
      {"GroupsRankBySumOfTwo", grouped, {0}, split_bias, {2, 3}, {0.5, 0.5}},
      {"GroupsRankByMaximum",
       with(grouped, &Routing::group_top, 1),
       {0},
       split_bias,
       {0, 1},
       {0.5, 0.5}},
      {"LowerGroupWinsATie", grouped, {0}, {0}, {0, 1}, {0.5, 0.5}},
      {"BiasStaysFp32",
       with(sigmoid, &Routing::top_k, 1),
       {0},
       {7.000, 7.004, 7.008, 7.012},
       {3},
       {0.5}},
      {"UnderflowedScoresNormaliseToZero", normalised, {-200}, {}, {0, 1}, {0, 0}},
      {"SoftplusKeepsItsTail",
       with(all_four, &Routing::score, Score::kSqrtSoftplus),
       {-20, -12, -11.8886719, 100},
       {},
       {3, 2, 1, 0},
       {10, 2.620638e-3, 2.478748e-3, 4.539993e-5}},
      {"SoftmaxIsOverAllExperts", softmax, {2 * ln2, ln2, 0, 0}, {}, {0, 1}, {0.5, 0.25}},
      {"SoftmaxOfLargeLogits", softmax, {1000, -1000, 1000, -kInf}, {}, {0, 2}, {0.5, 0.5}},
      {"NormMinBoundsTheDenominator",
       with(normalised, &Routing::norm_min, 4.0F),
       {0},
       {},
       {0, 1},
       {0.125, 0.125}},
      {"NormEpsIsAddedAfterTheBound",
       with(with(normalised, &Routing::norm_min, 4.0F), &Routing::norm_eps, 1.0F),
       {0},
       {},
       {0, 1},
       {0.1, 0.1}},
      {"ScaleFollowsTheNorm",
       with(normalised, &Routing::scale, 2.5F),
       {0},
       {},
       {0, 1},
       {1.25, 1.25}},
  };
  for (const int experts : {3, 60, 288, 384, 896}) {
    std::vector<double> logits(experts);
    logits.back() = 1;
    const double sum = experts - 1 + std::exp(1.0);
    table.push_back({fmt::format("BestOf{}IsLast", experts),
                     with(softmax, &Routing::num_experts, experts),
                     logits,
                     {},
                     {experts - 1, 0},
                     {std::exp(1.0) / sum, 1 / sum}});
  }
  // Each small term is under half of the last bit of 1, and together they are 4e-5 of it.
  std::vector<double> peaked(kMaxExperts, -17);
  peaked[0] = 0;
  const double sum = 1 + (kMaxExperts - 1) * std::exp(-17.0);
  table.push_back({"SoftmaxSumKeepsSmallTerms",
                   with(softmax, &Routing::num_experts, kMaxExperts),
                   peaked,
                   {},
                   {0, 1},
                   {1 / sum, std::exp(-17.0) / sum}});
  return table;
}

using KnownRouteTest = TableTest<KnownRoute>;
MOEFUSE_TEST_TABLE(KnownRouteTest, known_routes(), every_device());

TEST_P(KnownRouteTest, Gives) {
  const int experts = row().routing.num_experts;
  std::optional<Tensor> bias;
  if (!row().bias.empty()) bias = make_tensor(DType::kF32, {experts}, row().bias);
  const Tensor logits = make_tensor(DType::kF32, {1, experts}, row().logits);
  const Choice choice = backend().route(logits, row().routing, bias);

  EXPECT_EQ(ids_of(choice.ids).values, row().ids);
  EXPECT_EQ(reference::choose(values_of(logits), row().routing, bias).values, row().ids);
  const reference::Values weights = values_of(choice.weights);
  for (std::size_t i = 0; i < row().weights.size(); ++i) {
    EXPECT_NEAR(weights.values[i], row().weights[i], kWeightBound * row().weights[i]) << i;
  }
}

void expect_matches_float64(const Choice& choice, const Tensor& logits, const Routing& routing,
                            const std::optional<Tensor>& bias) {
  const reference::Ids ids = ids_of(choice.ids);
  ASSERT_EQ(reference::check_choice(values_of(logits), routing, bias, ids), std::nullopt);
  const reference::Values expected = reference::weigh(values_of(logits), routing, ids);
  const reference::Values weights = values_of(choice.weights);
  for (std::size_t i = 0; i < weights.values.size(); ++i) {
    const double value = expected.values[i];
    ASSERT_NEAR(weights.values[i], value,
                value > kSmallestBoundedWeight ? kWeightBound * value : kSmallestBoundedWeight)
        << "token " << i / routing.top_k << ", expert " << ids.values[i];
  }
}

struct RandomRoute {
  std::string name;
  Routing routing;
  DType dtype;
  bool has_bias;
};

std::vector<RandomRoute> random_routes() {
  const std::vector<RandomRoute> shapes = {
      {"1of1", {.num_experts = 1, .top_k = 1, .normalize = true}, DType::kF32, false},
      {"7of7", {.num_experts = 7, .top_k = 7, .scale = 1.5F}, DType::kF16, true},
      {"5of33",
       {.num_experts = 33, .top_k = 5, .normalize = true, .norm_min = 0.9F},
       DType::kBF16,
       false},
      {"4of63Grouped",
       {.num_experts = 63, .top_k = 4, .num_groups = 9, .top_groups = 2, .group_top = 1},
       DType::kF32,
       false},
      {"8of256Grouped",
       {.num_experts = 256,
        .top_k = 8,
        .normalize = true,
        .norm_eps = 1e-20F,
        .scale = 2.5F,
        .num_groups = 8,
        .top_groups = 4},
       DType::kF32,
       true},
      {"9of1023InSmallGroups",
       {.num_experts = 1023, .top_k = 9, .num_groups = 341, .top_groups = 40, .group_top = 3},
       DType::kF16,
       true},
      {"17of999InLargeGroups",
       {.num_experts = 999, .top_k = 17, .num_groups = 3, .top_groups = 1, .group_top = 5},
       DType::kBF16,
       true},
      {"32of1024", {.num_experts = 1024, .top_k = 32, .normalize = true}, DType::kF32, true},
  };
  std::vector<RandomRoute> table;
  for (const Score score : kScores) {
    for (RandomRoute route : shapes) {
      route.name = to_string(score) + "_" + route.name;
      route.routing.score = score;
      table.push_back(route);
    }
  }
  return table;
}

class RandomRouteTest : public TableTest<RandomRoute> {
 protected:
  std::optional<Tensor> bias() const {
    if (!row().has_bias) return std::nullopt;
    return random_normal(DType::kF32, {row().routing.num_experts}, 1, 0.2);
  }
  Tensor random_logits(std::int64_t tokens) const {
    return random_normal(row().dtype, {tokens, row().routing.num_experts}, 2, 3, -1);
  }
  Choice route(const Tensor& logits) const {
    return backend().route(logits, row().routing, bias());
  }
};
MOEFUSE_TEST_TABLE(RandomRouteTest, random_routes(), every_device());

TEST_P(RandomRouteTest, MatchesFloat64) {
  const Tensor logits = random_logits(67);
  expect_matches_float64(route(logits), logits, row().routing, bias());
}

TEST_P(RandomRouteTest, SurvivesRowsThatAreNotFinite) {
  const Tensor logits = random_logits(4);
  fill(logits[0], kNan);
  fill(logits[1], -kInf);
  fill(element(logits, {2, logits.shape[1] / 2}), kInf);
  const Choice choice = route(logits);
  EXPECT_EQ(reference::check_choice(values_of(logits), row().routing, bias(), ids_of(choice.ids)),
            std::nullopt);

  const Choice alone = route(logits.slice(0, 3, 4));
  EXPECT_TRUE(same_bits(choice.ids[3], alone.ids[0]));
  EXPECT_TRUE(same_bits(choice.weights[3], alone.weights[0]));
}

TEST_P(RandomRouteTest, TakesColumnSlices) {
  const Tensor logits = random_logits(9);
  const Choice packed = route(logits);
  const Device device = backend().device;
  const Framed ids(zeros(DType::kI32, packed.ids.shape), device, 1);
  const Framed weights(zeros(DType::kF32, packed.ids.shape), device, 3);
  const Framed input(logits, device, 1);
  std::optional<Tensor> sliced_bias;
  if (row().has_bias) sliced_bias = Framed(*bias(), device, 1).view;
  moefuse::route(input.view, row().routing, sliced_bias, {ids.view, weights.view});
  EXPECT_TRUE(same_bits(ids.view, packed.ids));
  EXPECT_TRUE(same_bits(weights.view, packed.weights));
  EXPECT_TRUE(ids.margins_are_intact() && weights.margins_are_intact());
}

using RouterTest = BackendTest;
MOEFUSE_TEST_ON(RouterTest, every_device());

// With k = E every score is a weight, down to the smallest that has a bound.
TEST_P(RouterTest, WeightsAreAccurateOverTheWholeRange) {
  std::vector<double> sweep(256 * kMaxTopK);
  for (std::size_t i = 0; i < sweep.size(); ++i) {
    sweep[i] = -60 + 2.9 * static_cast<double>(i % kMaxTopK) + 3.6e-4 * static_cast<double>(i);
  }
  const Tensor logits = make_tensor(DType::kF32, {256, kMaxTopK}, sweep);
  for (const Score score : kScores) {
    SCOPED_TRACE(to_string(score));
    const Routing routing{.num_experts = kMaxTopK, .top_k = kMaxTopK, .score = score};
    expect_matches_float64(backend().route(logits, routing), logits, routing, std::nullopt);
  }
}

// The logits 1 and 1 + 2^-9 are equal in BF16.
TEST_P(RouterTest, LogitsAreNeverRoundedTo16Bits) {
  const int hidden = kLoneShape.hidden;
  const LayerSpec spec{
      .router_weight = zeros(DType::kBF16, {2, hidden}),
      .routing = {.num_experts = 2, .top_k = 1},
      .experts = lone_experts({}, backend().format, {2, hidden, kLoneShape.inner})};
  fill(spec.router_weight.slice(1, 0, 1), 1);
  fill(element(spec.router_weight, {1, 1}), 0x1p-9);
  const Layer layer = backend().load(spec);
  for (const std::int64_t tokens : {1, 16, 4096}) {
    const Tensor x = zeros(DType::kBF16, {tokens, hidden});
    fill(x.slice(1, 0, 2), 1);
    EXPECT_TRUE(same_bits(run_router(layer, x).ids, make_tensor(DType::kI32, {tokens, 1}, {1})));
  }
}

}  // namespace
}  // namespace moefuse::test
