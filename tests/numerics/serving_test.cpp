// What engines need of a call: logits of their own, padding rows, and a share of the experts.
#include <gmock/gmock.h>

#include <algorithm>

#include "reference/compare.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using enum DType;
using testing::Each;

constexpr int kServedExperts = 6;
constexpr int kTopK = 3;
constexpr int kServedHidden = 128;
constexpr LayerRecipe kServed = {.routing = {.num_experts = kServedExperts,
                                             .top_k = kTopK,
                                             .score = Score::kSigmoid,
                                             .normalize = true,
                                             .num_groups = 3,
                                             .top_groups = 2},
                                 .hidden = kServedHidden,
                                 .inner = 64,
                                 .selection_bias = true};

// Each block routes the first batch for itself, and the blocks share out the second.
constexpr std::array<std::int64_t, 2> kBatches = {5, 70};

class ServingTest : public BackendTest {
 protected:
  struct Result {
    Tensor out;
    Choice record;
    Tensor counts;
  };

  static Tensor on_device(const Tensor& tensor) { return tensor.to(backend().device); }

  // Also checks that `route` makes the same choice.
  static Result call(const Layer& layer, const Tensor& input, Extras extras = {}) {
    const Tensor x = on_device(input);
    const auto poisoned_choice = [&] {
      const Dims shape = {x.shape[0], kTopK};
      return Choice{poisoned(kI32, shape, x.device), poisoned(kF32, shape, x.device)};
    };
    const Choice routed = poisoned_choice();
    layer.route(x, routed, {}, extras);
    Result result = {poisoned(x.dtype, x.shape, x.device), poisoned_choice(),
                     on_device(zeros(kI64, {kServedExperts}))};
    extras.record = result.record;
    extras.counts = result.counts;
    layer(x, result.out, {}, extras);
    EXPECT_TRUE(same_bits(routed.ids, result.record.ids));
    EXPECT_TRUE(same_bits(routed.weights, result.record.weights));
    return result;
  }

  static Tensor every_third(std::int64_t tokens) {
    Tensor mask = zeros(kBool, {tokens});
    for (std::int64_t t = 1; t < tokens; t += 3) static_cast<std::uint8_t*>(mask.data)[t] = 1;
    return on_device(mask);
  }

  // The experts from `first` on, in the places that `map` names.
  LayerSpec shard(std::int64_t first, std::int64_t count, const std::vector<double>& map) const {
    LayerSpec part = spec_;
    ExpertsSpec& experts = part.experts;
    for (Tensor* tensor : {&experts.gate_up, &experts.down, &experts.gate_up_scale.value(),
                           &experts.down_scale.value()}) {
      *tensor = tensor->slice(0, first, first + count);
    }
    experts.expert_map = make_tensor(kI32, {kServedExperts}, map);
    return part;
  }

  LayerSpec spec_ = random_layer(kServed, kF8E4M3);
};
MOEFUSE_TEST_ON(ServingTest, every_device());

TEST_P(ServingTest, LogitsGiveTheBitsOfRouteAndThenExperts) {
  spec_.router_weight = {};
  const Layer layer = backend().load(spec_);
  const Experts experts = backend().load(spec_.experts);
  for (const std::int64_t tokens : kBatches) {
    for (const DType dtype : {kF32, kF16, kBF16}) {
      const Tensor x = random_input(tokens, kServedHidden, kBF16);
      const Tensor logits = random_normal(dtype, {tokens, kServedExperts}, 3, 2);
      const Choice choice = backend().route(logits, spec_.routing, spec_.selection_bias);
      const Result result = call(layer, x, {.logits = Framed(logits, backend().device, 1).view});
      EXPECT_TRUE(same_bits(result.record.ids, choice.ids));
      EXPECT_TRUE(same_bits(result.record.weights, choice.weights));
      EXPECT_TRUE(same_bits(result.out, run(experts, x, choice)));
    }
  }
}

TEST_P(ServingTest, SkippedRowsAreZerosAndLeaveNoTrace) {
  spec_.shared = random_experts({1, kServedHidden, 32}, kF8E4M3);
  spec_.experts.output_scale = -1;
  const Layer layer = backend().load(spec_);
  for (const std::int64_t tokens : kBatches) {
    const Tensor x = random_input(tokens, kServedHidden, kBF16);
    const Result expected = call(layer, x);
    for (std::int64_t t = 1; t < tokens; t += 3) {
      fill(x[t], kNan);
      fill(expected.out[t], 0);
      fill(expected.record.ids[t], -1);
      fill(expected.record.weights[t], 0);
    }
    const Result result = call(layer, x, {.skip = every_third(tokens)});
    EXPECT_TRUE(same_bits(result.out, expected.out));
    EXPECT_TRUE(same_bits(result.record.ids, expected.record.ids));
    EXPECT_TRUE(same_bits(result.record.weights, expected.record.weights));
    for (int expert = 0; expert < kServedExperts; ++expert) {
      EXPECT_EQ(ids_of(result.counts)(0, expert),
                std::ranges::count(ids_of(expected.record.ids).values, expert));
    }
    const Result none = call(layer, x, {.skip = poisoned(kBool, {tokens}, backend().device)});
    EXPECT_THAT(values_of(none.out).values, Each(0.0));
  }
}

TEST_P(ServingTest, ExpertsAloneSkipRowsToo) {
  const Experts experts = backend().load(spec_.experts);
  for (const std::int64_t tokens : kBatches) {
    const Tensor x = on_device(random_input(tokens, kServedHidden, kBF16));
    const Choice choice = call(backend().load(spec_), x).record;
    const Tensor expected = run(experts, x, choice);
    for (std::int64_t t = 1; t < tokens; t += 3) {
      fill(choice.weights[t], kNan);
      fill(expected[t], 0);
    }
    experts(x, choice, x, {}, {.skip = every_third(tokens)});
    EXPECT_TRUE(same_bits(x, expected));
  }
}

TEST_P(ServingTest, AShardRunsItsOwnSlotsAndReportsThemAll) {
  const Layer whole = backend().load(spec_);
  const Experts all = backend().load(spec_.experts);
  // Any entry that is no place counts as -1.
  const LayerSpec part = shard(2, 2, {-1, 2, 0, 1, -7, 1000});
  for (const std::int64_t tokens : kBatches) {
    const Tensor x = random_input(tokens, kServedHidden, kBF16);
    const Result expected = call(whole, x);
    const Result result = call(backend().load(part), x);
    EXPECT_TRUE(same_bits(result.record.ids, expected.record.ids));
    EXPECT_TRUE(same_bits(result.record.weights, expected.record.weights));
    EXPECT_TRUE(same_bits(result.counts, expected.counts));
    EXPECT_TRUE(same_bits(result.out, run(backend().load(part.experts), x, expected.record)));

    std::vector<double> own;
    for (const std::int64_t id : ids_of(expected.record.ids).values)
      own.push_back(id / 2 == 1 ? static_cast<double>(id) : -1);
    const Choice masked = {make_tensor(kI32, {tokens, kTopK}, own), expected.record.weights};
    EXPECT_TRUE(same_bits(result.out, run(all, x, masked)));
  }
}

// An expert's list then gets more slots than there are tokens.
TEST_P(ServingTest, AMapIsBorrowedAndMaySendEveryIdToOneExpert) {
  const Layer layer = backend().load(shard(2, 2, {-1}));
  const Tensor x = random_input(kBatches.back(), kServedHidden, kBF16);
  EXPECT_THAT(values_of(run(layer, x)).values, Each(0.0));
  fill(layer.spec().experts.expert_map.value(), 0);
  const Result result = call(layer, x);
  EXPECT_TRUE(backend().is_accurate(result.out, shard(2, 2, {0}), x, ids_of(result.record.ids)));
}

}  // namespace
}  // namespace moefuse::test
