// The checks must reject what the bounds forbid, and nothing else.
#include "reference/compare.h"

#include "support/tensors.h"

namespace moefuse::test {
namespace {

using reference::Values;
using Doubles = std::vector<double>;

Values matrix(std::int64_t rows, std::int64_t columns, const Doubles& repeated) {
  return values_of(make_tensor(DType::kF32, {rows, columns}, repeated));
}

TEST(RelativeError, OverTheBatchAndForEachToken) {
  const reference::Error error =
      reference::relative_error(matrix(2, 2, {3, 5, 0, 12}), matrix(2, 2, {3, 4, 0, 12}));
  EXPECT_DOUBLE_EQ(error.worst_token, 1.0 / 5);
  EXPECT_DOUBLE_EQ(error.batch, 1.0 / 13);
}

TEST(RelativeError, OfNanAndOfZero) {
  const auto worst = [](const Doubles& result, const Doubles& expected) {
    return reference::relative_error(matrix(2, 1, result), matrix(2, 1, expected)).worst_token;
  };
  EXPECT_EQ(worst({kNan, 1}, {1, 1}), kInf);
  EXPECT_EQ(worst({1, 1}, {1, kNan}), kInf);
  EXPECT_EQ(worst({1e-30, 1}, {0, 1}), kInf);
  EXPECT_EQ(worst({0, 0}, {0, 0}), 0);
}

// The logits are zero, so the keys are the bias plus one half.
bool accepts(Routing routing, const Doubles& bias, const Doubles& ids) {
  routing.num_experts = static_cast<int>(bias.size());
  routing.top_k = static_cast<int>(ids.size());
  routing.score = Score::kSigmoid;
  return !reference::check_choice(Values(1, routing.num_experts), routing,
                                  make_tensor(DType::kF32, {routing.num_experts}, bias),
                                  ids_of(make_tensor(DType::kI32, {routing.top_k}, ids)));
}

TEST(CheckChoice, WantsDistinctExpertsBestFirst) {
  const Doubles bias = {1, 3, 2, kNan};
  EXPECT_TRUE(accepts({}, bias, {1, 2}));
  EXPECT_TRUE(accepts({}, bias, {1, 2, 0, 3}));
  for (const Doubles& wrong : {Doubles{2, 1}, {1, 0}, {1, 1}, {1, -1}, {1, 4}, {1, 2, 3}}) {
    EXPECT_FALSE(accepts({}, bias, wrong)) << testing::PrintToString(wrong);
  }
}

TEST(CheckChoice, AllowsNearTiesButNoChainOfThem) {
  const Doubles bias = {16e-5, 8e-5, 0};
  EXPECT_TRUE(accepts({}, bias, {1, 0}));
  EXPECT_TRUE(accepts({}, bias, {0, 2}));
  EXPECT_FALSE(accepts({}, bias, {2}));
  EXPECT_FALSE(accepts({}, bias, {1, 2}));
}

TEST(CheckChoice, WantsTheBestGroups) {
  const Routing one_of_two{.num_groups = 2, .top_groups = 1};
  EXPECT_TRUE(accepts(one_of_two, {0.4, -0.4, 0.2, 0.1}, {2, 3}));
  EXPECT_FALSE(accepts(one_of_two, {0.4, -0.4, 0.2, 0.1}, {0, 1}));
  EXPECT_FALSE(accepts(one_of_two, {0.4, -0.4, 0.2, 0.1}, {0, 2}));

  const Doubles near_tie = {0.4, -0.1, 0.2, 0.10005};
  EXPECT_TRUE(accepts(one_of_two, near_tie, {2, 3}));
  EXPECT_TRUE(accepts(one_of_two, near_tie, {0, 1}));
  EXPECT_FALSE(accepts(one_of_two, near_tie, {0, 2}));
}

// Group 0 is always kept. Whether expert 2 can be chosen turns on which other group is.
TEST(CheckChoice, AccountsForKeptGroupsThatGaveNoExpert) {
  const Routing two_of_three{.num_groups = 3, .top_groups = 2};
  EXPECT_TRUE(accepts(two_of_three, {1, 1, 2, -2, 0, -5e-5}, {2}));
  EXPECT_TRUE(accepts(two_of_three, {1, 1, 2, -2, 0, -5e-5}, {0}));
  EXPECT_FALSE(accepts(two_of_three, {1, 1, 2, -2, 0, -5e-4}, {0}));
}

TEST(CheckChoice, NamesTheTokenAndBothChoices) {
  const Routing routing{.num_experts = 2, .top_k = 1};
  EXPECT_EQ(reference::check_choice(matrix(2, 2, {1, 0, 0, 1}), routing, {}, reference::Ids(2, 1)),
            "token 1: expected experts [1] or keys within 0.0001 of theirs, got [0]");
}

// Exact values are 1, and the quantising reference's are 1.04 if there is one.
bool passes(std::int64_t tokens, double first, double others, bool quantised) {
  Values result = matrix(tokens, 1, {others});
  result(0, 0) = first;
  const auto rounded = quantised ? std::optional(matrix(tokens, 1, {1.04})) : std::nullopt;
  return !reference::judge(result, matrix(tokens, 1, {1}), rounded).failure;
}

TEST(Judge, BoundsEachTokenWithWideActivations) {
  EXPECT_TRUE(passes(100, 1.009, 0.991, false));
  EXPECT_FALSE(passes(100, 1.011, 1, false));
  EXPECT_FALSE(passes(100, kNan, 1, false));
}

TEST(Judge, BoundsEachTokenAgainstTheQuantisingReference) {
  EXPECT_TRUE(passes(100, 1.04 * 1.059, 1.04, true));
  EXPECT_FALSE(passes(100, 1.04 * 1.061, 1.04, true));
}

TEST(Judge, BoundsTheBatchFrom64Tokens) {
  EXPECT_TRUE(passes(64, 1.04, 1.04 * 0.991, true));
  EXPECT_FALSE(passes(64, 1.04, 1.04 * 0.989, true));
  EXPECT_TRUE(passes(63, 1.04, 1.04 * 0.989, true));
}

TEST(Judge, BoundsTheExcessOverTheQuantisingReference) {
  EXPECT_TRUE(passes(64, 1.0439, 1.0439, true));
  EXPECT_FALSE(passes(64, 1.0441, 1.0441, true));
  EXPECT_TRUE(passes(63, 1.0441, 1.0441, true));
}

}  // namespace
}  // namespace moefuse::test
