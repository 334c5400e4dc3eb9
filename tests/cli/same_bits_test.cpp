#include "cli/same_bits.h"

#include <gmock/gmock.h>

#include "presets/random.h"

namespace moefuse::cli {
namespace {

using testing::HasSubstr;
using testing::Optional;

Layer small_layer(float scale) {
  const LayerSpec spec{.router_weight = Tensor::empty(DType::kBF16, {4, 32}),
                       .routing = {.num_experts = 4, .top_k = 2, .scale = scale},
                       .experts = {.gate_up = Tensor::empty(DType::kBF16, {4, 64, 32}),
                                   .down = Tensor::empty(DType::kBF16, {4, 32, 32})}};
  for (const Tensor& weights : {spec.router_weight, spec.experts.gate_up, spec.experts.down}) {
    checkpoint::fill_bell_bf16(weights, weights.num_elements(), 0.2F);
  }
  return Layer(spec);
}

TEST(SameBits, EveryArrangementNoticesASlightlyDifferentLayer) {
  const SameBits bits(small_layer(1.0F), checkpoint::random_hidden_states(9, 32, 0));
  const std::array<std::int64_t, 2> rows = {8, 3};

  const Layer same = small_layer(1.0F);
  EXPECT_EQ(bits.prefix(same, 7), std::nullopt);
  EXPECT_EQ(bits.each_alone(same, rows), std::nullopt);
  EXPECT_EQ(bits.shuffled(same), std::nullopt);

  const Layer other = small_layer(1.004F);
  EXPECT_THAT(bits.prefix(other, 7), Optional(HasSubstr("7 of 7 rows differ")));
  EXPECT_THAT(bits.each_alone(other, rows), Optional(HasSubstr("the first is token 8")));
  EXPECT_THAT(bits.shuffled(other), Optional(HasSubstr("9 of 9 rows differ")));
}

TEST(SameBits, MadeUpExtrasStayWithTheirTokens) {
  LayerSpec spec = small_layer(1.0F).spec();
  std::array<std::int32_t, 6> table = {0, 1, 2, 3, 3, 0};
  spec.expert_table = Tensor::view(table.data(), DType::kI32, {3, 2});
  spec.router_weight = Tensor::empty(DType::kBF16, {4, 96});
  checkpoint::fill_bell_bf16(spec.router_weight, 1, 0.2F);
  const Layer layer(spec);
  const SameBits bits(layer, checkpoint::random_hidden_states(9, 32, 0));
  EXPECT_EQ(bits.each_alone(layer, std::array<std::int64_t, 2>{8, 3}), std::nullopt);
  EXPECT_EQ(bits.shuffled(layer), std::nullopt);
}

}  // namespace
}  // namespace moefuse::cli
