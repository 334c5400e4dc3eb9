// What `Layer`, `Experts` and `route` do before a back end is reached.
#include "moefuse/layer.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "core/refusal.h"
#include "layer/ops.h"

namespace moefuse {
namespace {

using enum DType;
using testing::StartsWith;

Tensor filled(float value, const Dims& shape) {
  Tensor tensor = Tensor::empty(kF32, shape);
  std::fill_n(static_cast<float*>(tensor.data), tensor.num_elements(), value);
  return tensor;
}

LayerSpec small_layer() {
  return {.router_weight = filled(0, {2, 32}),
          .routing = {.num_experts = 2, .top_k = 1},
          .experts = {filled(1, {2, 64, 32}), filled(1, {2, 32, 32})}};
}

TEST(Layer, KeepsWeightsThatHaveAnOwnerAlive) {
  const Layer layer(small_layer());
  const Tensor x = filled(1, {1, 32});
  layer(x, x);
  // Gate and up are 32, down adds 32 of their products, and the routing weight is a half.
  EXPECT_FLOAT_EQ(*static_cast<float*>(x.data), 32 * 32 * 32 / 2.0F);
}

TEST(Layer, NoTokensIsSuccessEvenWithoutMemory) {
  const Layer layer(small_layer());
  const Tensor x = Tensor::view(nullptr, kBF16, {0, 32});
  const Choice choice{Tensor::view(nullptr, kI32, {0, 1}), Tensor::view(nullptr, kF32, {0, 1})};
  EXPECT_NO_THROW(layer(x, x));
  EXPECT_NO_THROW(layer.route(x, choice));
  EXPECT_NO_THROW(Experts(layer.spec().experts)(x, choice, x));
  EXPECT_NO_THROW(route(Tensor::view(nullptr, kF32, {0, 2}), layer.spec().routing, {}, choice));
}

TEST(Layer, EveryEntryValidates) {
  LayerSpec spec = small_layer();
  const Layer layer(spec);
  const Tensor narrow = filled(0, {1, 16});
  EXPECT_THAT(refusal([&] { layer(narrow, narrow); }), StartsWith("x:"));
  EXPECT_THAT(refusal([&] { layer.route(narrow, {}); }), StartsWith("x:"));
  EXPECT_THAT(refusal([&] { Experts(spec.experts)(narrow, {}, narrow); }), StartsWith("x:"));
  EXPECT_THAT(refusal([&] { route(narrow, spec.routing, {}, {}); }), StartsWith("logits:"));
  EXPECT_THAT(refusal([&] { layer.warm(kI32); }), StartsWith("dtype:"));
  EXPECT_THAT(refusal([] { const Experts empty({}); }), StartsWith("gate_up:"));
  spec.router_weight.data = nullptr;
  EXPECT_THAT(refusal([&] { const Layer hollow(spec); }), StartsWith("router_weight:"));
}

TEST(Layer, NamesAGpuThatIsNotThere) {
  ExpertsSpec spec = small_layer().experts;
  spec.gate_up.device = spec.down.device = Device::cuda(99);
  EXPECT_THAT(refusal<DeviceError>([&] { const Experts experts(spec); }),
              StartsWith("cuda:99 cannot be used: "));
}

TEST(Activate, RefusesOtherKindsThanSwiglu) {
  const Tensor rows = Tensor::empty(DType::kF32, {0, 32});
  EXPECT_EQ(refusal([&] { activate(rows, rows, Activation::named("geglu"), rows); }),
            "activation: expected swiglu outside the experts, got geglu");
}

}  // namespace
}  // namespace moefuse
