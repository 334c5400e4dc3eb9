// Views, aliasing, leftovers in memory, borrowed weights, and sizes at both extremes.
#include <algorithm>
#include <cmath>

#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

class MemoryTest : public BackendTest {
 protected:
  static Tensor input(std::int64_t tokens) {
    return random_input(tokens, kPlainLayer.hidden, kPlainLayer.input);
  }
  static Device device() { return backend().device; }

  const LayerSpec spec_ = random_layer(kPlainLayer, backend().format);
};
MOEFUSE_TEST_ON(MemoryTest, every_backend());

TEST_P(MemoryTest, NoTokensWriteNothing) {
  const Layer layer = backend().load(spec_);
  const Tensor x = input(2).to(device()).slice(0, 1, 1);
  const Tensor out = poisoned(x.dtype, {2, x.shape[1]}, device());
  layer(x, out.slice(0, 1, 1));
  const Choice choice = run_router(layer, x);
  EXPECT_EQ(run(backend().load(spec_.experts), x, choice).shape, x.shape);
  EXPECT_TRUE(same_bits(out, poisoned(out.dtype, out.shape)));
}

TEST_P(MemoryTest, EveryRowIsWrittenAndNoOther) {
  constexpr std::int64_t kTokens = 4101;
  const Tensor x = input(kTokens).to(device());
  const Tensor out = poisoned(x.dtype, {kTokens + 200, x.shape[1]}, device());
  backend().load(spec_)(x, out.slice(0, 0, kTokens));
  const reference::Values written = values_of(out.slice(0, 0, kTokens));
  EXPECT_TRUE(std::all_of(written.values.begin(), written.values.end(),
                          [](double value) { return std::isfinite(value); }));
  EXPECT_TRUE(
      same_bits(out.slice(0, kTokens, kTokens + 200), poisoned(x.dtype, {200, x.shape[1]})));
}

TEST_P(MemoryTest, OutMayBeX) {
  const Layer layer = backend().load(spec_);
  const Experts experts = backend().load(spec_.experts);
  for (const std::int64_t tokens : {1, 300}) {
    const Tensor expected = run(layer, input(tokens));
    const Tensor x = input(tokens).to(device());
    layer(x, x);
    EXPECT_TRUE(same_bits(x, expected));

    const Choice choice = run_router(layer, input(tokens));
    const Choice there{choice.ids.to(device()), choice.weights.to(device())};
    copy(input(tokens), x);
    experts(x, there, x);
    EXPECT_TRUE(same_bits(x, run(experts, input(tokens), choice)));
  }
}

TEST_P(MemoryTest, ColumnSlicesGiveThePackedResult) {
  const Layer layer = backend().load(spec_);
  const Experts experts = backend().load(spec_.experts);
  const Tensor x = input(37);
  const Choice choice = run_router(layer, x);
  for (const std::int64_t margin : {1, 2, 8}) {
    SCOPED_TRACE(margin);
    const Framed sliced(x, device(), margin);
    const Framed out(poisoned(x.dtype, x.shape), device(), margin);
    layer(sliced.view, out.view);
    EXPECT_TRUE(same_bits(out.view, run(layer, x)));

    const Framed ids(choice.ids, device(), margin);
    const Framed weights(choice.weights, device(), margin);
    fill(out.view, kNan);
    experts(sliced.view, {ids.view, weights.view}, out.view);
    EXPECT_TRUE(same_bits(out.view, run(experts, x, choice)));
    EXPECT_TRUE(out.margins_are_intact());
  }
}

TEST_P(MemoryTest, StridedWeightsGiveThePackedResult) {
  // The GPU wants rows of weights on multiples of 16 bytes.
  const std::int64_t margin = backend().is_gpu() ? 16 : 1;
  LayerSpec strided = spec_;
  ExpertsSpec& experts = strided.experts;
  for (Tensor* weights : {&strided.router_weight, &experts.gate_up, &experts.down}) {
    *weights = Framed(*weights, device(), margin).view;
  }
  for (std::optional<Tensor>* scales : {&experts.gate_up_scale, &experts.down_scale}) {
    if (*scales) *scales = Framed(**scales, device(), 1).view;
  }
  const Tensor x = input(37);
  EXPECT_TRUE(same_bits(run(backend().load(strided), x), run(backend().load(spec_), x)));
}

TEST_P(MemoryTest, LeftoversDoNotReachSkippedSlots) {
  const Experts experts = backend().load(spec_.experts);
  const Tensor x = input(3);
  const Dims shape{3, kPlainLayer.routing.top_k};
  const Tensor ones = make_tensor(DType::kF32, shape, {1});
  const Choice sparse{make_tensor(DType::kI32, shape, {1, -1, -1, -1, -1, -1, -1, -1}), ones};
  const Choice dense{make_tensor(DType::kI32, shape, {0, 1, 2, 3, 4, 5, 6, 7}), ones};

  // A call with every slot in use leaves its values all over the workspace.
  run(experts, zeros(x.dtype, x.shape), dense);
  const Tensor after_zeros = run(experts, x, sparse);
  run(experts, poisoned(x.dtype, x.shape), dense);
  EXPECT_TRUE(same_bits(run(experts, x, sparse), after_zeros));
  EXPECT_TRUE(backend().is_accurate(after_zeros, spec_.experts, x, sparse));
}

TEST_P(MemoryTest, UpdatesInPlaceTakeEffect) {
  const Layer layer = backend().load(spec_);
  const Tensor x = input(9);
  const Tensor before = run(layer, x);

  LayerSpec fresh = spec_;
  fresh.router_weight = random_normal(kPlainLayer.router, spec_.router_weight.shape, 77, 0.05);
  fresh.experts =
      random_experts({kPlainLayer.routing.num_experts, kPlainLayer.hidden, kPlainLayer.inner},
                     backend().format, 78);
  const ExpertsSpec& loaded = layer.spec().experts;
  copy(fresh.router_weight, layer.spec().router_weight);
  copy(fresh.experts.gate_up, loaded.gate_up);
  copy(fresh.experts.down, loaded.down);
  if (loaded.gate_up_scale) {
    copy(*fresh.experts.gate_up_scale, *loaded.gate_up_scale);
    copy(*fresh.experts.down_scale, *loaded.down_scale);
  }
  const Tensor after = run(layer, x);
  EXPECT_FALSE(same_bits(after, before));
  EXPECT_TRUE(same_bits(after, run(backend().load(fresh), x)));
}

// Offsets pass 2^31 here, which takes gigabytes.
using FullSizeTest = BackendTest;
MOEFUSE_TEST_ON(FullSizeTest, fp8_backends());

TEST_P(FullSizeTest, ManyTokens) {
  constexpr std::int64_t kTokens = 40000;
  const LayerRecipe recipe{.routing = kPlainLayer.routing, .hidden = 7168, .inner = 128};
  const LayerSpec spec = random_layer(recipe, backend().format);
  const Layer layer = backend().load(spec);
  const Tensor x = random_input(kTokens, recipe.hidden, recipe.input);
  const Tensor out = run(layer, x);
  for (const std::int64_t first : {std::int64_t{0}, kTokens / 2, kTokens - 64}) {
    const Tensor part = x.slice(0, first, first + 64);
    const Tensor result = out.slice(0, first, first + 64);
    EXPECT_TRUE(same_bits(result, run(layer, part)));
    EXPECT_TRUE(backend().is_accurate(result, spec, part, ids_of(run_router(layer, part).ids)));
  }
}

TEST_P(FullSizeTest, LastOfManyLargeExperts) {
  constexpr int kExperts = 512;
  const ExpertsSpec last = random_experts({1, 4096, 2048}, backend().format);
  // The other experts are never written, or read.
  const auto as_last = [](const Tensor& one) {
    Tensor all = Tensor::empty(one.dtype, {kExperts, one.shape[1], one.shape[2]}, backend().device);
    copy(one[0], all[kExperts - 1]);
    return all;
  };
  const Experts experts = backend().load(ExpertsSpec{.gate_up = as_last(last.gate_up),
                                                     .down = as_last(last.down),
                                                     .gate_up_scale = as_last(*last.gate_up_scale),
                                                     .down_scale = as_last(*last.down_scale)});
  const Tensor x = random_input(9, 4096, DType::kBF16);
  const Tensor ones = make_tensor(DType::kF32, {9, 1}, {1});
  const Tensor out = run(experts, x, {make_tensor(DType::kI32, {9, 1}, {kExperts - 1}), ones});
  EXPECT_TRUE(backend().is_accurate(out, last, x, {zeros(DType::kI32, {9, 1}), ones}));
}

}  // namespace
}  // namespace moefuse::test
