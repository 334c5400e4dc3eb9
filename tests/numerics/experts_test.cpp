// Activations, scales and the combine, on experts whose outputs are known.
#include <cmath>

#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

// The GPU rounds each expert's output to BF16. With BF16 weights it rounds the intermediate too.
double tolerance(const Backend& backend) {
  const int roundings = !backend.is_gpu() ? 0 : backend.format == DType::kBF16 ? 2 : 1;
  return 1e-5 + roundings * 0x1p-8;
}

void expect_rows(const Backend& backend, const Tensor& out, double first, double rest = 0) {
  const reference::Values values = values_of(out);
  for (std::int64_t token = 0; token < values.rows; ++token) {
    for (std::int64_t h = 0; h < values.columns; ++h) {
      const double expected = h == 0 ? first : rest;
      ASSERT_NEAR(values(token, h), expected, tolerance(backend) * std::abs(expected))
          << "token " << token << ", column " << h;
    }
  }
}

struct Slots {
  std::vector<double> ids = {0, -1, -1, -1};
  std::vector<double> weights = {1};

  Choice for_tokens(std::int64_t tokens) const {
    const Dims shape{tokens, std::ssize(ids)};
    return {make_tensor(DType::kI32, shape, ids), make_tensor(DType::kF32, shape, weights)};
  }
};

struct KnownOutput {
  std::string name;
  Activation activation;
  std::vector<LoneWeights> experts;
  double expected;
  Slots slots = {};
};

std::vector<KnownOutput> known_outputs() {
  const Activation plain;
  const Activation oai = Activation::named("swigluoai");
  const Activation situ = Activation::named("situ");
  std::vector<LoneWeights> powers;
  for (int e = 0; e < kLoneShape.experts; ++e) powers.push_back(returning(1 << e));
  return {
      {"Silu", plain, {{-3, 1}}, -0.14227762},
      {"VeryNegativeGate", plain, {{-256, 1}}, 0},
      {"ClampBoundsGateAndUp", {.clamp = 10.0F}, {{20, -20}}, -99.995460},
      {"GateHasNoLowerBound", {.clamp = 10.0F}, {{-12, 1}}, -7.3730095e-5},
      {"ClampBeforeSwish", {.clamp = 4.0F}, {{6, 1}}, 3.9280552},
      {"ClampAfterSwish", {.clamp = 4.0F, .clamp_after = true}, {{6, 1}}, 4},
      {"AlphaAndUpBias", oai, {{1, 0}}, 0.84579577},
      {"UpBiasFollowsTheClamp", oai, {{9, 9}}, 55.999625},
      {"IntermediateExceedsF16", plain, {{300, 300, 0x1p-10}}, 87.890625},
      {"GateAndUpHaveTheirOwnScales", plain, {{1, 4}}, 2.9242343},
      {"RepeatedIds", plain, powers, 0.75 * 4 + 0.25 * 32, {{2, 2, 2, 5}, {0.25}}},
      {"EverySlotToOneExpert", plain, powers, 128, {{7, 7, 7, 7}, {0.25}}},
      {"WeightsFollowTheirSlots", plain, powers, 8 - 2 + 16 + 0, {{3, 0, 6, 1}, {1, -2, 0.25, 0}}},
      {"SkippedSlotsAddNothing", plain, powers, 2, {{-1, 1, 8, -0x1p31}, {kNan, 1, kInf, 1}}},
      {"EverySlotSkipped", plain, powers, 0, {{-1, -1, 1000, -7}, {kNan}}},
      // 1 + 2^30 - 2^30 + 2 is 3 with a wider sum, and 1 in the order of the experts.
      {"SlotsAddInOrderInFp32", plain, powers, 2, {{3, 2, 1, 0}, {0.125, 0x1p28, -0x1p29, 2}}},
      {"ErfGelu", Activation::named("geglu"), {{-3, 1}}, -0.0040496941},
      {"TanhGelu", Activation::named("geglu_tanh"), {{-3, 1}}, -0.0036373921},
      {"TanhGeluOfAVeryNegativeGate", Activation::named("geglu_tanh"), {{-256, 1}}, 0},
      {"SituCapsBoth", situ, {{256, -512}}, -100},
      // 4 tanh(-2) sigmoid(-8) 25 tanh(1)
      {"SituSigmoidSeesTheUncappedGate", situ, {{-8, 25}}, -0.0246213318},
      {"SituWithoutCapsIsSwiglu", {.kind = ActivationKind::kSitu}, {{-3, 1}}, -0.14227762},
  };
}

using KnownOutputTest = TableTest<KnownOutput>;
MOEFUSE_TEST_TABLE(KnownOutputTest, known_outputs(), every_backend());

TEST_P(KnownOutputTest, Gives) {
  ExpertsSpec spec = lone_experts(row().experts, backend().format);
  spec.activation = row().activation;
  const Experts experts = backend().load(spec);
  for (const std::int64_t tokens : {1, 150}) {
    const Tensor out = run(experts, lone_input(tokens), row().slots.for_tokens(tokens));
    expect_rows(backend(), out, row().expected);
  }
}

class ExpertsTest : public BackendTest {
 protected:
  static Tensor run_once(const ExpertsSpec& spec, const Tensor& x = lone_input(1),
                         const Slots& slots = {}) {
    return run(backend().load(spec), x, slots.for_tokens(x.shape[0]));
  }
};
MOEFUSE_TEST_ON(ExpertsTest, every_backend());

TEST_P(ExpertsTest, ActivationsDoNotShareAKernel) {
  ExpertsSpec spec = lone_experts({{1, 0}}, backend().format);
  spec.activation = Activation::named("swigluoai");
  expect_rows(backend(), run_once(spec), 0.84579577);
  spec.activation = {};
  expect_rows(backend(), run_once(spec), 0);
}

TEST_P(ExpertsTest, DownBiasIsWeightedWithItsExpert) {
  ExpertsSpec spec = lone_experts({}, backend().format);
  spec.down_bias = make_tensor(DType::kBF16, {kLoneShape.experts, kLoneShape.hidden}, {1});
  expect_rows(backend(), run_once(spec, lone_input(3), {{0, 1, 2, 3}, {0.25}}), 1, 1);
  expect_rows(backend(), run_once(spec, lone_input(3), {{0, -1, 2, -1}, {0.25}}), 0.5, 0.5);
}

TEST_P(ExpertsTest, ScaleNeverTouchesTheSharedExpert) {
  const auto [count, hidden, inner] = kLoneShape;
  for (const int top_k : {1, 4}) {
    const Layer layer = backend().load(LayerSpec{
        .router_weight = random_normal(DType::kBF16, {count, hidden}, 1, 1),
        .routing = {.num_experts = count, .top_k = top_k, .normalize = true, .scale = 2.5F},
        .experts = lone_experts(std::vector(count, returning(1)), backend().format),
        .shared = lone_experts({returning(1)}, backend().format, {1, hidden, inner})});
    expect_rows(backend(), run(layer, lone_input(3)), 3.5);
  }
}

TEST_P(ExpertsTest, WideIdsAreNotCutTo32Bits) {
  const Experts experts =
      backend().load(lone_experts({returning(1), returning(2)}, backend().format));
  const Choice choice{make_tensor(DType::kI64, {1, 4}, {0x1p32, 1, -0x1p32 + 1, 0x1p62}),
                      make_tensor(DType::kF32, {1, 4}, {1})};
  expect_rows(backend(), run(experts, lone_input(1), choice), 2);
}

TEST_P(ExpertsTest, SquaredReluHasNoGate) {
  ExpertsSpec spec = lone_experts({{7, 3}, {7, -3}}, backend().format);
  spec.activation = Activation::named("relu2");
  spec.gate_up = spec.gate_up.slice(1, kLoneShape.inner, spec.gate_up.shape[1]);
  if (spec.gate_up_scale) spec.gate_up_scale = spec.gate_up_scale->slice(1, 1, 2);
  expect_rows(backend(), run_once(spec), 9);
  expect_rows(backend(), run_once(spec, lone_input(1), {{1}}), 0);
}

// On the output, the weight would give SiLU(4) = 3.928.
TEST_P(ExpertsTest, WeightGoesOnTheInput) {
  ExpertsSpec spec = lone_experts({{4, 4}}, backend().format);
  spec.weight_on_input = true;
  expect_rows(backend(), run_once(spec, lone_input(2), {{0, -1}, {0.25}}), 0.73105858);
}

TEST_P(ExpertsTest, IdentityExpertsFollowTheOthers) {
  ExpertsSpec spec = lone_experts({returning(16)}, backend().format);
  spec.identity_experts = 2;
  expect_rows(backend(), run_once(spec, lone_input(2), {{9, 0, 10, 8}, {1, 2, 4, 8}}), 1 + 32 + 8);
}

class NibblesTest : public ExpertsTest {};
MOEFUSE_TEST_ON(NibblesTest, every_device());

// Gate 0.5 * 64 from the low nibble, up 1 * 2^-3 from the high one.
TEST_P(NibblesTest, LowOneComesFirst) {
  const ExpertsSpec spec{.gate_up = zeros(DType::kF4E2M1x2, {1, 64, 16}),
                         .down = zeros(DType::kF4E2M1x2, {1, 32, 16}),
                         .gate_up_scale = make_tensor(DType::kF8E8M0, {1, 64, 1}, {127}),
                         .down_scale = make_tensor(DType::kF8E8M0, {1, 32, 1}, {127})};
  fill(element(spec.gate_up, {0, 0, 0}), 0x01);
  fill(element(spec.gate_up, {0, 32, 0}), 0x20);
  fill(element(spec.down, {0, 0, 0}), 0x21);
  const Tensor x = zeros(DType::kF32, {1, 32});
  fill(element(x, {0, 0}), 64);
  fill(element(x, {0, 1}), 0.125);
  expect_rows(backend(), run_once(spec, x), 0.5 * 32 * 0.125);
}

class ScalesTest : public ExpertsTest {};
MOEFUSE_TEST_ON(ScalesTest, fp8_backends());

// Rounded to a power of two, the scale would give 64 or 128.
TEST_P(ScalesTest, AreNotRounded) {
  const ExpertsSpec spec = lone_experts({{0.75, 1}}, backend().format);
  fill(spec.gate_up[0][0], 1);
  expect_rows(backend(), run_once(spec, make_tensor(DType::kF32, {1, kLoneShape.hidden}, {1})), 96);
}

TEST_P(ScalesTest, TinyIntermediateStaysFinite) {
  const reference::Values out =
      values_of(run_once(lone_experts({{1e-18, 2e-19}}, backend().format)));
  EXPECT_NEAR(out(0, 0), 1e-37, 1.01e-37);
  for (std::int64_t h = 1; h < out.columns; ++h) EXPECT_EQ(out(0, h), 0);
}

class ZeroBlockTest : public BackendTest {
 protected:
  static constexpr int kTokens = 5;

  Tensor output() const {
    const Slots slots{{0, 1, 2, 3, 4, 5, 6, 7}, {0.125}};
    return run(backend().load(spec_), x_, slots.for_tokens(kTokens));
  }

  const ExpertsSpec spec_ = random_layer(kPlainLayer, backend().format).experts;
  const Tensor x_ = random_input(kTokens, kPlainLayer.hidden, kPlainLayer.input);
};
MOEFUSE_TEST_ON(ZeroBlockTest, fp8_backends());

// Zero and minus zero are equal here, and NaN is equal to nothing.
TEST_P(ZeroBlockTest, ZeroRowGivesZero) {
  fill(x_[2], 0);
  EXPECT_EQ(values_of(output()[2]).values, std::vector<double>(kPlainLayer.hidden));
}

TEST_P(ZeroBlockTest, ZeroInputsAddExactlyZero) {
  fill(x_.slice(1, 0, kScaleBlock), 0);
  const reference::Values before = values_of(output());
  fill(spec_.gate_up.slice(2, 0, kScaleBlock), 448);
  EXPECT_EQ(values_of(output()).values, before.values);
}

TEST_P(ZeroBlockTest, ZeroScaleAddsExactlyZero) {
  fill(spec_.gate_up_scale->slice(2, 0, 1), 0);
  fill(spec_.down_scale->slice(1, 1, 2), 0);
  const Tensor out = output();
  EXPECT_EQ(values_of(out.slice(1, kScaleBlock, 2 * kScaleBlock)).values,
            std::vector<double>(kTokens * kScaleBlock));
  fill(spec_.gate_up.slice(2, 0, kScaleBlock), 0);
  EXPECT_EQ(values_of(output()).values, values_of(out).values);
}

}  // namespace
}  // namespace moefuse::test
