#include <gmock/gmock.h>

#include <functional>

#include "cuda/launch/backend.h"
#include "support/specs.h"

namespace moefuse::cuda {
namespace {

using testing::StartsWith;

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

TEST_F(GpuSupport, TakesExpertsWithOrWithoutARouter) {
  EXPECT_EQ(reason([](LayerSpec&) {}), "");
  EXPECT_EQ(reason([](LayerSpec& s) { s = {.experts = s.experts}; }), "");
}

TEST_F(GpuSupport, RefusesFloat32WeightsByName) {
  expect_refused("float32 weights: not implemented on the GPU",
                 [](ExpertsSpec& s) { s.gate_up.dtype = s.down.dtype = DType::kF32; });
}

TEST_F(GpuSupport, RefusesRowsThatTheCopyEngineCannotRead) {
  expect_refused("down: expected rising rows that start on multiples of 16 bytes",
                 [](ExpertsSpec& s) { s.down.strides[1] += 1; });
  expect_refused("gate_up: expected rising rows", [](ExpertsSpec& s) {
    s.gate_up = s.gate_up.transposed();
    s.gate_up.strides[2] += 1;
  });
}

}  // namespace
}  // namespace moefuse::cuda
