#include <gmock/gmock.h>

#include <functional>

#include "cuda/backend.h"
#include "support/specs.h"

namespace moefuse::cuda {
namespace {

using testing::StartsWith;

Tensor shaped(DType dtype, const Dims& shape) { return Tensor::view(nullptr, dtype, shape); }

class GpuSupport : public testing::Test {
 protected:
  std::string reason(const std::function<void(LayerSpec&)>& change) const {
    LayerSpec changed = spec_;
    change(changed);
    return why_unsupported(changed).value_or("");
  }

  // In the routed experts, and in the shared one.
  void expect_refused(const std::string& words,
                      const std::function<void(ExpertsSpec&)>& change) const {
    EXPECT_THAT(reason([&](LayerSpec& s) { change(s.experts); }), StartsWith(words));
    EXPECT_THAT(reason([&](LayerSpec& s) { change(s.shared.value()); }),
                StartsWith("shared." + words));
  }

 private:
  LayerSpec spec_ = test::random_layer(
      {.routing = {.num_experts = 4, .top_k = 2}, .hidden = 256, .inner = 256, .shared_inner = 256},
      DType::kF8E4M3);
};

TEST_F(GpuSupport, TakesFp8BlocksWithOrWithoutARouter) {
  EXPECT_EQ(reason([](LayerSpec&) {}), "");
  EXPECT_EQ(reason([](LayerSpec& s) { s = {.experts = s.experts}; }), "");
  EXPECT_EQ(why_unsupported(Extras{}), std::nullopt);
}

TEST_F(GpuSupport, RefusesOptionsOfTheExpertsByName) {
  for (const std::string name : {"geglu", "geglu_tanh", "relu2", "situ"}) {
    expect_refused("activation: expected swiglu on the GPU, got " + name,
                   [&](ExpertsSpec& s) { s.activation = Activation::named(name); });
  }
  expect_refused("interleaved:", [](ExpertsSpec& s) { s.interleaved = true; });
  expect_refused("weight_on_input:", [](ExpertsSpec& s) { s.weight_on_input = true; });
  expect_refused("identity_experts:", [](ExpertsSpec& s) { s.identity_experts = 1; });
}

TEST_F(GpuSupport, RefusesOtherFormatsByName) {
  for (const DType dtype : {DType::kF4E2M1x2, DType::kI4x2}) {
    expect_refused("gate_up: expected float8_e4m3fn weights on the GPU, got " + to_string(dtype),
                   [&](ExpertsSpec& s) { s.gate_up.dtype = dtype; });
  }
  expect_refused("gate_up stored transposed:",
                 [](ExpertsSpec& s) { s.gate_up = s.gate_up.transposed(); });
  expect_refused("down stored transposed:", [](ExpertsSpec& s) { s.down = s.down.transposed(); });
  expect_refused("down_scale:",
                 [](ExpertsSpec& s) { s.down_scale.value().dtype = DType::kF8E8M0; });
  for (const Dims& blocks : {Dims{16, 8}, Dims{512, 8}, Dims{512, 1}, Dims{2, 1}, Dims{1, 1}}) {
    expect_refused("gate_up_scale:", [&](ExpertsSpec& s) {
      s.gate_up_scale = shaped(DType::kF32, {s.num_experts(), blocks[0], blocks[1]});
    });
  }
}

TEST_F(GpuSupport, RefusesOptionsOfTheRouterByName) {
  const Tensor matrix = shaped(DType::kF32, {4, 64});
  EXPECT_THAT(reason([&](LayerSpec& s) { s.router_weight = matrix; }), StartsWith("router_weight"));
  EXPECT_THAT(reason([&](LayerSpec& s) { s.selection_bias = matrix; }),
              StartsWith("selection_bias"));
  EXPECT_THAT(reason([&](LayerSpec& s) { s.shared_gate = matrix; }), StartsWith("shared_gate:"));
  EXPECT_THAT(reason([&](LayerSpec& s) { s.expert_scale = matrix; }), StartsWith("expert_scale:"));
  EXPECT_THAT(reason([&](LayerSpec& s) { s.expert_table = matrix; }), StartsWith("expert_table:"));
}

TEST_F(GpuSupport, RefusesEachExtraByName) {
  const auto refusal = [](const Extras& extras) { return why_unsupported(extras).value_or(""); };
  EXPECT_THAT(refusal({.router_input = Tensor{}}), StartsWith("router_input:"));
  EXPECT_THAT(refusal({.token_ids = Tensor{}}), StartsWith("token_ids:"));
  EXPECT_THAT(refusal({.bias_rows = Tensor{}}), StartsWith("bias_rows:"));
  EXPECT_THAT(refusal({.replay = Tensor{}}), StartsWith("replay:"));
  EXPECT_THAT(refusal({.record = Choice{}}), StartsWith("record:"));
  EXPECT_THAT(refusal({.counts = Tensor{}}), StartsWith("counts:"));
}

}  // namespace
}  // namespace moefuse::cuda
