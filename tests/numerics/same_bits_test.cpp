// A token's output depends on that token, the weights and the spec, and on nothing else.
// The grouped layer's output is F32, which hides no difference in rounding.
#include <omp.h>

#include <thread>

#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

class SameBitsTest : public BackendTest {
 protected:
  static Tensor input(std::int64_t tokens) {
    return random_input(tokens, kGroupedLayer.hidden, kGroupedLayer.input);
  }

  const LayerSpec spec_ = random_layer(kGroupedLayer, backend().format);
};
MOEFUSE_TEST_ON(SameBitsTest, every_backend());

TEST_P(SameBitsTest, AloneAndInABatchOf4096) {
  const Layer layer = backend().load(spec_);
  const Tensor x = input(4096).to(backend().device);
  const Tensor out = run(layer, x);
  const Choice choice = run_router(layer, x);
  for (const auto& [first, count] : {std::pair{0, 1},
                                     {4095, 1},
                                     {77, 2},
                                     {5, 3},
                                     {9, 4},
                                     {100, 5},
                                     {200, 6},
                                     {1001, 7},
                                     {2047, 16},
                                     {31, 65},
                                     {3583, 513}}) {
    SCOPED_TRACE(testing::Message() << count << " tokens from " << first);
    const Tensor part = x.slice(0, first, first + count);
    EXPECT_TRUE(same_bits(run(layer, part), out.slice(0, first, first + count)));
    const Choice alone = run_router(layer, part);
    EXPECT_TRUE(same_bits(alone.ids, choice.ids.slice(0, first, first + count)));
    EXPECT_TRUE(same_bits(alone.weights, choice.weights.slice(0, first, first + count)));
  }
}

TEST_P(SameBitsTest, InAnyOrderOfTokens) {
  const Layer layer = backend().load(spec_);
  const auto reversed = [](const Tensor& rows) {
    Tensor result = Tensor::empty(rows.dtype, rows.shape);
    for (std::int64_t t = 0; t < rows.shape[0]; ++t) copy(rows[t], result[rows.shape[0] - 1 - t]);
    return result;
  };
  const Tensor x = input(203);
  EXPECT_TRUE(same_bits(run(layer, reversed(x)), reversed(run(layer, x))));
}

TEST_P(SameBitsTest, WhateverTheOtherRowsHold) {
  const Layer layer = backend().load(spec_);
  const Tensor x = input(16);
  const Tensor expected = run(layer, x).slice(0, 6, 9);
  for (const double other : {0.0, kNan, 1e30, -kInf}) {
    fill(x.slice(0, 0, 6), other);
    fill(x.slice(0, 9, 16), other);
    EXPECT_TRUE(same_bits(run(layer, x).slice(0, 6, 9), expected)) << other;
  }
}

TEST_P(SameBitsTest, AsALayerAndAsItsTwoHalves) {
  const LayerSpec spec = random_layer(kPlainLayer, backend().format);
  const Layer layer = backend().load(spec);
  const Tensor x = random_input(70, kPlainLayer.hidden, kPlainLayer.input);
  EXPECT_TRUE(same_bits(run(backend().load(spec.experts), x, run_router(layer, x)), run(layer, x)));
}

TEST_P(SameBitsTest, FromSeveralCallersAtOnce) {
  const Layer layer = backend().load(spec_);
  const Tensor x = input(64);
  const Tensor expected = run(layer, x);
  std::vector<std::jthread> callers;
  for (const int first : {0, 20, 63}) {
    callers.emplace_back([&, first] {
      for (int call = 0; call < 5; ++call) {
        EXPECT_TRUE(same_bits(run(layer, x.slice(0, first, 64)), expected.slice(0, first, 64)));
      }
    });
  }
}

class OrientationTest : public SameBitsTest {};
MOEFUSE_TEST_ON(OrientationTest, gpu_backends());

TEST_P(OrientationTest, DoesNotChangeTheBits) {
  const Layer layer = backend().load(spec_);
  const Layer automatic = gpu_backends().front().load(spec_);
  for (const std::int64_t tokens : {1, 7, 64, 513, 4096}) {
    const Tensor x = input(tokens);
    EXPECT_TRUE(same_bits(run(layer, x), run(automatic, x))) << tokens << " tokens";
  }
}

using RouterTilingTest = BackendTest;
MOEFUSE_TEST_ON(RouterTilingTest, {gpu_backends().front()});

// The width ends within a run, and has more runs than shared memory has room for at once. With so
// many experts, up to four tokens get tiles of four experts.
TEST_P(RouterTilingTest, DoesNotChangeTheBitsOfAWideRouter) {
  constexpr int kExperts = 301;
  constexpr int kWidth = 20000;
  constexpr int kTokens = 300;
  const Layer layer =
      backend().load({.router_weight = random_normal(DType::kBF16, {kExperts, kWidth}, 1, 0.005),
                      .routing = {.num_experts = kExperts, .top_k = 32, .score = Score::kSigmoid},
                      .experts = lone_experts({}, backend().format, {kExperts, 128, 128})});
  const Tensor x = zeros(DType::kBF16, {kTokens, 128}).to(kGpu);
  const Tensor router_input = random_input(kTokens, kWidth, DType::kBF16).to(kGpu);
  const auto weights_of = [&](int tokens) {
    const Choice choice = {poisoned(DType::kI32, {tokens, 32}, kGpu),
                           poisoned(DType::kF32, {tokens, 32}, kGpu)};
    layer.route(x.slice(0, 0, tokens), choice, {},
                {.router_input = router_input.slice(0, 0, tokens)});
    return choice.weights;
  };
  const Tensor all = weights_of(kTokens);
  for (const int tokens : {1, 2, 3, 4, 5, 16, 17}) {
    EXPECT_TRUE(same_bits(weights_of(tokens), all.slice(0, 0, tokens))) << tokens << " tokens";
  }
}

class ThreadCountTest : public SameBitsTest {
 protected:
  void TearDown() override { omp_set_num_threads(usual_); }

 private:
  int usual_ = omp_get_max_threads();
};
MOEFUSE_TEST_ON(ThreadCountTest, cpu_backends());

TEST_P(ThreadCountTest, DoesNotChangeTheBits) {
  const Layer layer = backend().load(spec_);
  for (const std::int64_t tokens : {1, 150}) {
    const Tensor x = input(tokens);
    omp_set_num_threads(1);
    const Tensor expected = run(layer, x);
    for (const int threads : {2, 3, 17}) {
      omp_set_num_threads(threads);
      EXPECT_TRUE(same_bits(run(layer, x), expected)) << threads << " threads";
    }
  }
}

}  // namespace
}  // namespace moefuse::test
