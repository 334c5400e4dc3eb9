// The oracle, against values that can be worked out on paper.
#include "reference/reference.h"

#include <cmath>

#include "math/formats.h"
#include "math/quantize.h"
#include "moefuse/error.h"
#include "reference/numbers.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using reference::Activations;
using reference::Values;
using Doubles = std::vector<double>;

Values row(const Doubles& values) {
  Values result(1, std::ssize(values));
  result.values = values;
  return result;
}

reference::Ids id_row(const Doubles& ids) {
  return ids_of(make_tensor(DType::kI64, {std::ssize(ids)}, ids));
}

// Of one expert with the weight 1.
Values output(const ExpertsSpec& spec, const Values& x, Activations activations) {
  return reference::experts(spec, x, id_row({0}), row({1}), activations);
}

TEST(Reference, ReadsStridedViews) {
  const Doubles values = {1, 2, 3, 4, 5, 6};
  EXPECT_EQ(values_of(make_tensor(DType::kF16, {2, 3}, values).slice(1, 1, 3)).values,
            (Doubles{2, 3, 5, 6}));
  EXPECT_EQ(ids_of(make_tensor(DType::kI32, {2, 3}, values).slice(1, 2, 3)).values,
            (std::vector<std::int64_t>{3, 6}));
  EXPECT_THROW(values_of(zeros(DType::kI32, {1})), ArgumentError);
  EXPECT_THROW(ids_of(zeros(DType::kF32, {1})), ArgumentError);
  EXPECT_THROW(values_of(zeros(DType::kF32, {1, 1, 1})), ArgumentError);
}

TEST(Reference, Logits) {
  const LayerSpec spec{.router_weight = make_tensor(DType::kBF16, {2, 3}, {1, 2, 3, -1, 0, 0.5}),
                       .logit_bias = make_tensor(DType::kF32, {2}, {100, 200})};
  EXPECT_EQ(reference::logits(spec, row({1, 10, -2})).values, (Doubles{115, 198}));
}

TEST(Reference, Weights) {
  const auto second_weight = [](const Routing& routing, const Doubles& logits) {
    return reference::weigh(row(logits), routing, id_row({2, 0}))(0, 1);
  };
  const Doubles logits = {std::log(3.0), std::log(4.0), 0};
  Routing routing{.num_experts = 3, .top_k = 2};
  EXPECT_NEAR(second_weight(routing, logits), 3.0 / 8, 1e-15);
  routing.score = Score::kSqrtSoftplus;
  EXPECT_NEAR(second_weight(routing, logits), std::sqrt(std::log(4.0)), 1e-15);
  EXPECT_DOUBLE_EQ(second_weight(routing, {-80, 0, 0}), std::exp(-40.0));
  routing.score = Score::kSigmoid;
  EXPECT_NEAR(second_weight(routing, logits), 0.75, 1e-15);
  routing.normalize = true;
  routing.scale = 2;
  EXPECT_NEAR(second_weight(routing, logits), 2 * 0.75 / 1.25, 1e-15);
  EXPECT_EQ(second_weight(routing, {-kInf, 0, -kInf}), 0);
  routing.norm_min = 2;
  routing.norm_eps = 1;
  EXPECT_NEAR(second_weight(routing, logits), 2 * 0.75 / 3, 1e-15);
}

// For x = (1, 2): gate = 20 + 40 + 4 = 64, up = 3 - 2 + 1 = 2, and the intermediate is 128.
ExpertsSpec small_expert() {
  return {.gate_up = make_tensor(DType::kF32, {1, 2, 2}, {20, 20, 3, -1}),
          .down = make_tensor(DType::kF32, {1, 2, 1}, {1, -0.5}),
          .gate_up_bias = make_tensor(DType::kF32, {1, 2}, {4, 1}),
          .down_bias = make_tensor(DType::kF32, {1, 2}, {0.25, 4})};
}

TEST(Reference, ExpertsAndTheirSum) {
  const Values x = row({1, 2});
  EXPECT_EQ(output(small_expert(), x, Activations::kExact).values, (Doubles{128.25, -60}));
  EXPECT_EQ(output(small_expert(), x, Activations::kFp8).values, (Doubles{128.25, -60}));
  const Values sum = reference::experts(small_expert(), x, id_row({0, 1, -1, 0}),
                                        row({0.5, kNan, kNan, 1.5}), Activations::kExact);
  EXPECT_EQ(sum.values, (Doubles{256.5, -120}));
}

TEST(Reference, LayerAddsTheSharedExpertUnscaled) {
  const LayerSpec spec{
      .router_weight = zeros(DType::kF32, {1, 2}),
      .routing = {.num_experts = 1, .top_k = 1, .score = Score::kSigmoid, .scale = 6},
      .experts = small_expert(),
      .shared = small_expert()};
  EXPECT_EQ(reference::layer(spec, row({1, 2}), id_row({0}), Activations::kExact).values,
            (Doubles{4 * 128.25, 4 * -60}));
}

TEST(Reference, Activations) {
  const auto activate = [](double gate, double up, const Activation& activation) {
    ExpertsSpec spec = lone_experts({{gate, up}}, DType::kF32);
    spec.activation = activation;
    return output(spec, values_of(lone_input(1)), Activations::kExact)(0, 0);
  };
  EXPECT_NEAR(activate(20, -20, {.clamp = 10.0F}), -99.995460213, 1e-9);
  EXPECT_NEAR(activate(-12, 1, {.clamp = 10.0F}), -7.3730095227e-5, 1e-15);
  EXPECT_NEAR(activate(6, 1, {.clamp = 4.0F}), 3.928055160, 1e-9);
  EXPECT_EQ(activate(6, 1, {.clamp = 4.0F, .clamp_after = true}), 4);
  EXPECT_NEAR(activate(1, 0, Activation::named("swigluoai")), 0.8457958, 1e-7);
  EXPECT_NEAR(activate(9, 9, Activation::named("swigluoai")), 55.999625, 1e-6);
}

TEST(Reference, QuantisesAGroupByItsLargestValue) {
  // Halved, these are 448, 17 (a tie), 19 (a tie), -100.5 and 3/4 of the smallest step.
  Doubles group = {896, 34, 38, -201, 0x1.8p-9, 0};
  reference::quantise_group(group);
  EXPECT_EQ(group, (Doubles{896, 32, 40, -208, 0x1p-8, 0}));
  Doubles zero = {0, 0};
  reference::quantise_group(zero);
  EXPECT_EQ(zero, (Doubles{0, 0}));
}

// One code in a thousand that differed would take a correct kernel past the bound on a batch.
TEST(Reference, QuantisesBf16ToTheSameCodesAsFp32Arithmetic) {
  for (std::uint16_t largest_code = 0x4000; largest_code < 0x4080; ++largest_code) {
    const float largest = math::bf16_to_float(largest_code);
    const math::GroupScale scale = math::group_scale(largest);
    for (std::uint16_t code = 0x3F00; code <= largest_code; ++code) {
      const float value = math::bf16_to_float(code);
      Doubles group = {largest, value};
      reference::quantise_group(group);
      const float rounded = math::e4m3_to_float(math::float_to_e4m3(value * scale.to_fp8));
      ASSERT_NEAR(group[1], rounded * scale.from_fp8, 1e-6) << value << " beside " << largest;
    }
  }
}

TEST(Reference, Fp8RoundsTheInputTheIntermediateAndTheOutput) {
  // Gate is 64 for both columns of the intermediate, from a block of x with its own scale.
  const ExpertsSpec spec = lone_experts({}, DType::kF8E4M3, {1, 256, 128});
  fill(*spec.gate_up_scale, 1);
  fill(element(*spec.gate_up_scale, {0, 0, 1}), 2);
  fill(element(*spec.down_scale, {0, 1, 0}), 1 + 0x1p-10);
  for (const int column : {0, 1}) fill(element(spec.gate_up, {0, column, 128}), 1);
  fill(element(spec.gate_up, {0, 128, 0}), 1);
  fill(element(spec.gate_up, {0, 129, 1}), 1.125);
  fill(element(spec.down, {0, 128, 1}), 1);
  Values x(1, 256);
  x(0, 0) = 448;
  x(0, 1) = 19;
  x(0, 128) = 32;
  EXPECT_EQ(output(spec, x, Activations::kExact)(0, 128), 64 * 19 * 1.125 * (1 + 0x1p-10));
  // 19 becomes 20, then 20 * 1.125 becomes 22, and BF16 drops the 2^-10.
  EXPECT_EQ(output(spec, x, Activations::kFp8)(0, 128), 64 * 22);
}

}  // namespace
}  // namespace moefuse::test
