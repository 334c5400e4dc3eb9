// What a call reads and writes about its routing.
#include <gmock/gmock.h>

#include "reference/compare.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using enum DType;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

class ExtrasTest : public BackendTest {
 protected:
  static constexpr int kTokens = 5;
  static constexpr int kHidden = 64;

  static Tensor on_device(const Tensor& tensor) { return tensor.to(backend().device); }

  static Choice poisoned_choice() {
    return {poisoned(kI32, {kTokens, 2}, backend().device),
            poisoned(kF32, {kTokens, 2}, backend().device)};
  }

  // Also checks that `route` makes the same choice.
  Tensor call(Extras extras) {
    for (auto* input :
         {&extras.router_input, &extras.token_ids, &extras.bias_rows, &extras.replay}) {
      if (*input) *input = on_device(**input);
    }
    const Layer layer = backend().load(spec_);
    const Tensor x = on_device(x_);
    const Choice choice = poisoned_choice();
    layer.route(x, choice, {}, extras);
    Tensor out = poisoned(kF32, x_.shape, backend().device);
    extras.record = record_ = poisoned_choice();
    layer(x, out, {}, extras);
    EXPECT_TRUE(same_bits(choice.ids, record_.ids));
    EXPECT_TRUE(same_bits(choice.weights, record_.weights));
    return out;
  }

  void expect_accurate(const Tensor& out, const std::optional<Tensor>& router_input = {}) const {
    const reference::Values input = values_of(router_input.value_or(x_));
    const reference::Values weights =
        reference::weigh(reference::logits(spec_, input), spec_, ids());
    EXPECT_THAT(values_of(record_.weights).values, Pointwise(DoubleNear(1e-5), weights.values));
    const reference::Values expected =
        reference::layer(spec_, values_of(x_), ids(), reference::Activations::kExact, input);
    EXPECT_LT(reference::relative_error(values_of(out), expected).worst_token,
              backend().is_gpu() ? 1e-2 : 1e-5);
  }

  reference::Ids ids() const { return ids_of(record_.ids); }

  LayerSpec spec_ = random_layer({.routing = {.num_experts = 6,
                                              .top_k = 2,
                                              .score = Score::kSqrtSoftplus,
                                              .normalize = true,
                                              .scale = 1.5F},
                                  .hidden = kHidden,
                                  .inner = 32,
                                  .shared_inner = 32},
                                 kBF16);
  const Tensor x_ = random_input(kTokens, kHidden, kF32);
  Choice record_;
};
MOEFUSE_TEST_ON(ExtrasTest, every_device());

TEST_P(ExtrasTest, ReplayingARecordGivesItsBits) {
  spec_.expert_scale = random_normal(kF32, {6}, 1, 1);
  const Tensor out = call({});
  expect_accurate(out);
  EXPECT_TRUE(same_bits(out, run(backend().load(spec_), x_)));
  const Framed recorded(record_.ids, backend().device, 1);
  // From here on the router would choose otherwise.
  spec_.selection_bias = make_tensor(kF32, {6}, {0, 0, 0, 0, 50, 100});
  EXPECT_FALSE(same_bits(call({}), out));
  EXPECT_TRUE(same_bits(call({.replay = recorded.view}), out));
}

TEST_P(ExtrasTest, ReplayedIdsMayRepeatOrBeSkipped) {
  const Tensor replay = make_tensor(kI64, {kTokens, 2}, {2, 2, 6, 1, -1, -5, 0x1p32, 0, 5, 4});
  expect_accurate(call({.replay = replay}));
  EXPECT_THAT(ids().values, ElementsAre(2, 2, -1, 1, -1, -1, -1, 0, 5, 4));
  EXPECT_THAT(values_of(record_.weights.slice(0, 0, 3)).values,
              ElementsAre(0.75, 0.75, 0, 1.5, 0, 0));
}

TEST_P(ExtrasTest, TokensOutsideTheTableAreSkipped) {
  // The rows on either side of the table hold valid ids, which would show if they were read.
  const Tensor table = make_tensor(kI32, {5, 2}, {1, 1, 5, 0, 2, 3, 4, 6, 1, 1}).slice(0, 1, 4);
  spec_.expert_table = table;
  const Tensor token_ids = make_tensor(kI64, {kTokens}, {0, -1, 2, 3, 0x1p32 + 1});
  expect_accurate(call({.token_ids = token_ids}));
  EXPECT_THAT(ids().values, ElementsAre(5, 0, -1, -1, 4, -1, -1, -1, -1, -1));
  EXPECT_THAT(reference::look_up_experts(table, ids_of(token_ids).values).values,
              ElementsAre(5, 0, -1, -1, 4, 6, -1, -1, -1, -1));
}

TEST_P(ExtrasTest, EachTokenHasItsRowOfTheBias) {
  spec_.selection_bias = make_tensor(kF32, {2, 6}, {100, 50, 0, 0, 0, 0, 0, 0, 0, 0, 50, 100});
  expect_accurate(call({.bias_rows = make_tensor(kI32, {kTokens}, {1, 0, 2, 1, -1})}));
  EXPECT_THAT(ids().values, ElementsAre(5, 4, 0, 1, -1, -1, 5, 4, -1, -1));
  call({});
  EXPECT_THAT(ids().values, ElementsAre(0, 1, 0, 1, 0, 1, 0, 1, 0, 1));
}

// The shared expert's gate still reads x.
TEST_P(ExtrasTest, RouterHasItsOwnInputAndWidth) {
  spec_.router_weight = random_normal(kBF16, {6, 96}, 1, 0.1);
  spec_.shared_gate = random_normal(kBF16, {1, kHidden}, 2, 0.1);
  const Tensor input = random_input(kTokens, 96, kF16, 3);
  expect_accurate(call({.router_input = input}), input);
  EXPECT_EQ(
      reference::check_choice(reference::logits(spec_, values_of(input)), spec_.routing, {}, ids()),
      std::nullopt);
}

TEST_P(ExtrasTest, OutMayBeTheRouterInput) {
  const Tensor input = on_device(random_input(kTokens, kHidden, kF32, 3));
  const Tensor expected = call({.router_input = input});
  backend().load(spec_)(on_device(x_), input, {}, {.router_input = input});
  EXPECT_TRUE(same_bits(input, expected));
}

TEST_P(ExtrasTest, CountsGrowWithEachCall) {
  const Tensor counts = on_device(make_tensor(kI64, {6}, {100}));
  call({.replay = make_tensor(kI32, {kTokens, 2}, {2, 2, 6, 1, -1, 2, 0, 1, 5, 2}),
        .counts = counts});
  EXPECT_THAT(ids_of(counts).values, ElementsAre(102, 104, 108, 100, 100, 102));
}

// Many tokens are routed between the GPU's blocks, and here all their slots name one expert.
TEST_P(ExtrasTest, ALargeBatchIsReplayedRecordedAndCounted) {
  constexpr int kMany = 300;
  const Tensor x = random_input(kMany, kHidden, kF32);
  const Tensor replay = make_tensor(kI32, {kMany, 2}, {4, 4, 4, -1, 4, 4});
  const Choice record = {poisoned(kI32, {kMany, 2}, backend().device),
                         poisoned(kF32, {kMany, 2}, backend().device)};
  const Tensor counts = on_device(zeros(kI64, {6}));
  const Tensor out = poisoned(kF32, x.shape, backend().device);
  backend().load(spec_)(on_device(x), out, {},
                        {.replay = on_device(replay), .record = record, .counts = counts});
  EXPECT_TRUE(backend().is_accurate(out, spec_, x, ids_of(replay)));
  EXPECT_TRUE(same_bits(record.ids, replay));
  EXPECT_THAT(ids_of(counts).values, ElementsAre(0, 0, 0, 0, 500, 0));
}

}  // namespace
}  // namespace moefuse::test
