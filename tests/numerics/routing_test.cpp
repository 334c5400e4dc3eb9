// The router: on inputs whose right result is known, and on random ones against float64.
#include <cmath>

#include "reference/compare.h"
#include "reference/route_cases.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using reference::KnownRoute;
using reference::RandomRoute;

constexpr double kWeightBound = 3e-6;
constexpr double kSmallestBoundedWeight = 1e-12;

using KnownRouteTest = TableTest<KnownRoute>;
MOEFUSE_TEST_TABLE(KnownRouteTest, reference::known_routes(), every_device());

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
MOEFUSE_TEST_TABLE(RandomRouteTest, reference::random_routes(), every_device());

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
  for (const Score score : reference::kScores) {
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
