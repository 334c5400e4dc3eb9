// Random layers against float64.
#include <random>

#include "reference/compare.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

struct RandomLayer {
  std::string name;
  LayerRecipe recipe;
};

std::vector<RandomLayer> random_layers() {
  return {
      {"Plain", kPlainLayer},
      {"GroupedAndShared", kGroupedLayer},
      {"OneExpert",
       {.routing = {.num_experts = 1, .top_k = 1, .score = Score::kSigmoid},
        .hidden = 128,
        .inner = 384,
        .input = DType::kF16,
        .router = DType::kF16}},
      {"MostExperts",
       {.routing = {.num_experts = kMaxExperts, .top_k = kMaxTopK, .normalize = true},
        .hidden = 128,
        .inner = 128,
        .router = DType::kF32}},
      {"BiasedSwigluOai",
       {.routing = {.num_experts = 13, .top_k = 2, .normalize = true},
        .hidden = 384,
        .inner = 256,
        .activation = Activation::named("swigluoai"),
        .input = DType::kF16,
        .biases = DType::kBF16,
        .shared_inner = 256}},
      {"ClampedSqrtSoftplus",
       {.routing = {.num_experts = 60,
                    .top_k = 6,
                    .score = Score::kSqrtSoftplus,
                    .normalize = true,
                    .norm_min = 1e-6F,
                    .scale = 1.5F},
        .hidden = 128,
        .inner = 256,
        .activation = {.clamp = 10.0F},
        .router = DType::kF16,
        .selection_bias = true,
        .shared_inner = 640}},
      {"ClampedAfter",
       {.routing = {.num_experts = 3, .top_k = 3},
        .hidden = 640,
        .inner = 128,
        .activation = {.clamp = 4.0F, .clamp_after = true},
        .input = DType::kF32,
        .biases = DType::kF32}},
  };
}

// Scale blocks that are cut short, and a gate/up boundary inside what would be a block.
std::vector<RandomLayer> ragged_layers() {
  const Routing routing{.num_experts = 5, .top_k = 2};
  return {
      {"Narrowest", {.routing = routing, .hidden = 32, .inner = 32}},
      {"Inner96", {.routing = routing, .hidden = 160, .inner = 96, .biases = DType::kF16}},
      {"Inner416", {.routing = routing, .hidden = 416, .inner = 416, .shared_inner = 160}},
  };
}

using RandomLayerTest = TableTest<RandomLayer>;
MOEFUSE_TEST_TABLE(RandomLayerTest, random_layers(), every_backend());
INSTANTIATE_TEST_SUITE_P(Ragged, RandomLayerTest, cases(ragged_layers(), every_backend()),
                         testing::PrintToStringParamName());

TEST_P(RandomLayerTest, MatchesFloat64) {
  const LayerRecipe& recipe = row().recipe;
  const LayerSpec spec = random_layer(recipe, backend().format);
  const Layer layer = backend().load(spec);
  for (const std::int64_t tokens : {1, 7, 131}) {
    SCOPED_TRACE(tokens);
    const Tensor x = random_input(tokens, recipe.hidden, recipe.input, tokens);
    const reference::Ids ids = ids_of(run_router(layer, x).ids);
    const reference::Values logits = reference::logits(spec, values_of(x));
    ASSERT_EQ(reference::check_choice(logits, spec.routing, spec.selection_bias, ids),
              std::nullopt);
    EXPECT_TRUE(backend().is_accurate(run(layer, x), spec, x, ids));
  }
}

// Sums in FP32 stay well within this bound. A product or logit with 16 bits, or TF32's 19, does
// not.
TEST_P(RandomLayerTest, RouterWorksInFp32) {
  const LayerRecipe& recipe = row().recipe;
  const LayerSpec spec = random_layer(recipe, backend().format);
  const Tensor x = random_input(33, recipe.hidden, recipe.input);
  const Choice choice = run_router(backend().load(spec), x);
  const reference::Values expected =
      reference::weigh(reference::logits(spec, values_of(x)), spec.routing, ids_of(choice.ids));
  EXPECT_LT(reference::relative_error(values_of(choice.weights), expected).worst_token, 5e-5);
}

using CallersChoiceTest = BackendTest;
MOEFUSE_TEST_ON(CallersChoiceTest, every_backend());

// About a third of the slots go to expert 3, some are skipped, and some experts get nothing.
TEST_P(CallersChoiceTest, SkewedIdsMatchFloat64) {
  const ExpertsSpec spec = random_layer(kPlainLayer, backend().format).experts;
  const Experts experts = backend().load(spec);
  const Dims shape{100, kPlainLayer.routing.top_k};
  std::mt19937 engine(1);
  std::vector<double> ids(shape[0] * shape[1]);
  for (double& id : ids) id = engine() % 3 == 0 ? 3 : 2 * static_cast<int>(engine() % 10) - 2;
  const Tensor x = random_input(shape[0], kPlainLayer.hidden, kPlainLayer.input);

  for (const auto& [id_type, weight_type] : {std::pair{DType::kI32, DType::kF32},
                                             {DType::kI64, DType::kBF16},
                                             {DType::kI32, DType::kF16}}) {
    SCOPED_TRACE(to_string(id_type) + " ids, " + to_string(weight_type) + " weights");
    const Choice choice{make_tensor(id_type, shape, ids), random_normal(weight_type, shape, 3, 1)};
    EXPECT_TRUE(backend().is_accurate(run(experts, x, choice), spec, x, choice));
  }
}

}  // namespace
}  // namespace moefuse::test
