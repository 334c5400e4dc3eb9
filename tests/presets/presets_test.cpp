#include "presets/presets.h"

#include <gmock/gmock.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/small_model.h"
#include "core/refusal.h"
#include "core/validate.h"
#include "math/formats.h"
#include "presets/random.h"
#include "reference/reference.h"

namespace moefuse::checkpoint {
namespace {

double root_mean_square(const std::vector<double>& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                   static_cast<double>(values.size()));
}

// FNV-1a.
std::uint64_t checksum(const Tensor& tensor) {
  std::uint64_t sum = 0xCBF29CE484222325U;
  for (const char byte : bytes_of(tensor)) {
    sum = (sum ^ static_cast<std::uint8_t>(byte)) * 0x100000001B3U;
  }
  return sum;
}

TEST(Presets, HaveTheirModelsShapes) {
  // H, I, E, k and the shared expert's width.
  const std::map<std::string, std::array<int, 5>> shapes = {
      {"qwen3-30b", {2048, 768, 128, 8, 0}},
      {"deepseek-v4-flash", {4096, 2048, 256, 6, 2048}},
      {"minimax-m3", {6144, 3072, 128, 4, 3072}},
      {"deepseek-v3", {7168, 2048, 256, 8, 2048}}};
  ASSERT_EQ(preset_names().size(), shapes.size());
  for (const std::string& name : preset_names()) {
    const LayerSpec spec = preset_shapes(name);
    validate(spec);
    EXPECT_EQ(spec.experts.gate_up.data, nullptr);
    EXPECT_EQ(spec.experts.gate_up.dtype, DType::kF8E4M3);
    EXPECT_THAT(shapes.at(name),
                testing::ElementsAre(spec.experts.hidden_width(), spec.experts.expert_width(),
                                     spec.routing.num_experts, spec.routing.top_k,
                                     spec.shared ? spec.shared->expert_width() : 0));
    EXPECT_EQ(spec.selection_bias.has_value(), name != "qwen3-30b");
  }
  EXPECT_EQ(preset_shapes("minimax-m3").shared->activation, Activation::named("swigluoai"));
  EXPECT_EQ(preset_shapes("deepseek-v4-flash").experts.activation.clamp, 10.0F);
  EXPECT_EQ(preset_shapes("deepseek-v3").routing.top_groups, 4);
  EXPECT_THAT(refusal([] { preset_shapes("qwen4"); }), testing::EndsWith("got 'qwen4'"));
}

TEST(Presets, SpreadTheLoadAndReachTheClamps) {
  LayerSpec spec = make_preset("qwen3-30b");
  const Tensor x = random_hidden_states(512, 2048, 0);
  const reference::Values logits = reference::logits(spec, reference::read_values(x));
  EXPECT_NEAR(root_mean_square(logits.values), 1.0, 0.03);
  const reference::Ids ids = reference::choose(logits, spec.routing, {});
  for (int expert = 0; expert < 128; ++expert) {
    EXPECT_NEAR(static_cast<double>(std::ranges::count(ids.values, expert)), 32, 24);
  }

  const reference::Values token = reference::read_values(x[0]);
  const auto output = [&] {
    return reference::layer(spec, token,
                            reference::choose(reference::logits(spec, token), spec.routing, {}),
                            reference::Activations::kExact);
  };
  const reference::Values unclamped = output();
  spec.experts.activation.clamp = 10.0F;
  reference::Values change = output();
  std::ranges::transform(change.values, unclamped.values, change.values.begin(), std::minus());
  // More than the accuracy bound, so that a back end which ignores the clamp fails its check.
  EXPECT_THAT(root_mean_square(change.values) / root_mean_square(unclamped.values),
              testing::AllOf(testing::Gt(0.01), testing::Lt(0.2)));
}

TEST(Random, Fp8ValuesAreBellShaped) {
  const Tensor codes = Tensor::empty(DType::kF8E4M3, {100003});
  fill_bell_fp8(codes, 1);
  std::vector<double> values;
  for (const char code : bytes_of(codes))
    values.push_back(math::e4m3_to_float(code) / kFp8Deviation);
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / 100003, 0.0, 0.01);
  EXPECT_NEAR(root_mean_square(values), 1.0, 0.02);
  const auto near = std::ranges::count_if(values, [](double v) { return std::abs(v) <= 1; });
  EXPECT_NEAR(static_cast<double>(near) / 100003, 0.69, 0.03);
}

// The sums were recorded from this generator. They keep it the same on every machine and release.
TEST(Random, ValuesAreTheSameEverywhere) {
  const int usual = omp_get_max_threads();
  for (const int threads : {1, 2, 5}) {
    omp_set_num_threads(threads);
    const Tensor codes = Tensor::empty(DType::kF8E4M3, {10007});
    const Tensor scales = Tensor::empty(DType::kF32, {101});
    fill_bell_fp8(codes, 1);
    fill_uniform_f32(scales, 1, 0.5F, 1.5F);
    EXPECT_EQ(checksum(codes), 13774321427479771228U);
    EXPECT_EQ(checksum(scales), 17116946180480725053U);
    EXPECT_EQ(checksum(random_hidden_states(6 + threads, 96, 1).slice(0, 0, 7)),
              3764067643814540265U);
  }
  omp_set_num_threads(usual);
}

}  // namespace
}  // namespace moefuse::checkpoint
