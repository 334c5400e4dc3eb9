// Gate and up rows in two tensors, as GGUF files have them.
#include "core/refusal.h"
#include "cuda/launch/backend.h"
#include "gguf/blocks.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

constexpr LayerRecipe kRecipe = {
    .routing = {.num_experts = 4, .top_k = 2}, .hidden = 64, .inner = 96, .biases = DType::kF32};

Tensor half_of(const Tensor& both, int half) {
  const Tensor view = both.slice(1, half * kRecipe.inner, (half + 1) * kRecipe.inner);
  Tensor own = Tensor::empty(view.dtype, view.shape);
  copy(view, own);
  return own;
}

LayerSpec apart(LayerSpec spec) {
  ExpertsSpec& experts = spec.experts;
  experts.up = half_of(experts.gate_up, 1);
  experts.gate_up = half_of(experts.gate_up, 0);
  experts.up_bias = half_of(experts.gate_up_bias.value(), 1);
  experts.gate_up_bias = half_of(experts.gate_up_bias.value(), 0);
  return spec;
}

TEST(SeparateUp, GivesTheBitsOfOneTensor) {
  LayerSpec spec = random_layer(kRecipe, DType::kBF16);
  const Tensor x = random_input(20, kRecipe.hidden, DType::kF32);
  const reference::Ids ids = ids_of(run_router(Layer(spec), x).ids);
  for (const Tensor& weights :
       {Tensor(spec.experts.gate_up), random_blocks(DType::kGgufQ4_0, 4, 192, 64, 1)}) {
    spec.experts.gate_up = weights;
    EXPECT_TRUE(same_bits(run(Layer(apart(spec)), x), run(Layer(spec), x)));
    EXPECT_EQ(
        reference::layer(apart(spec), values_of(x), ids, reference::Activations::kExact).values,
        reference::layer(spec, values_of(x), ids, reference::Activations::kExact).values);
  }
}

TEST(SeparateUp, RefusesWhatDoesNotFit) {
  const LayerSpec whole = apart(random_layer(kRecipe, DType::kBF16));
  const auto reason = [&](const auto& change) {
    ExpertsSpec spec = whole.experts;
    change(spec);
    return refusal([&] { Experts{spec}; });
  };
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.up->dtype = DType::kF16; }),
            "up: expected dtype bfloat16, like gate_up, got float16");
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.up->shape[0] = 3; }),
            "up: expected shape of the gate = [4, 96, 64], got [3, 96, 64]");
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.up->data = nullptr; }),
            "up: expected data for shape [4, 96, 64], got a null pointer");
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.up_bias = s.down_bias; }),
            "up_bias: expected shape [E, I] = [4, 96], got [4, 64]");
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.interleaved = true; }),
            "up: expected none with interleaved rows");
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.up_scale = s.up; }),
            "up_scale: expected none with bfloat16 weights, got shape [4, 96, 64]");
  EXPECT_EQ(reason([](ExpertsSpec& s) {
              s.activation = Activation::named("relu2");
              s.up.reset();
            }),
            "up_bias: expected up to go with it, got none");
  EXPECT_EQ(cuda::why_unsupported(whole), std::nullopt);
  LayerSpec mixed = whole;
  mixed.experts.up = Tensor::empty(DType::kBF16, {4, 64, 96}).transposed();
  EXPECT_EQ(
      cuda::why_unsupported(mixed),
      "up and a gate of which only one is transposed: not implemented on the GPU, only on the CPU");
}

}  // namespace
}  // namespace moefuse::test
