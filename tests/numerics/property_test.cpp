// Layers whose routing, shapes, formats and options are all drawn from a seed.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/argument.h"
#include "cuda/launch/backend.h"
#include "reference/compare.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using enum DType;

class Draw {
 public:
  explicit Draw(unsigned seed) : engine_(seed) {}

  int from(int least, int most) { return least + static_cast<int>(engine_() % (most - least + 1)); }
  bool one_in(int count) { return from(1, count) == 1; }
  template <typename T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[from(0, static_cast<int>(choices.size()) - 1)];
  }
  DType float_type() { return kFloatTypes[from(0, 2)]; }
  Tensor normal(DType dtype, const Dims& shape, double deviation, double mean = 0) {
    return random_normal(dtype, shape, engine_(), deviation, mean);
  }
  Tensor floats(const Dims& shape, double deviation) {
    return normal(float_type(), shape, deviation);
  }

  LayerSpec layer() {
    LayerSpec spec{.routing = routing()};
    const int count = spec.routing.num_experts;
    const int hidden = 32 * from(1, 9);
    const int identities = one_in(5) ? from(0, count - 1) : 0;
    spec.router_weight = floats({count, hidden}, 1 / std::sqrt(hidden));
    spec.experts = experts(count - identities, hidden);
    spec.experts.identity_experts = identities;
    spec.experts.weight_on_input = one_in(5);
    if (one_in(2)) spec.selection_bias = normal(kF32, {count}, 0.1);
    if (one_in(3)) spec.logit_bias = floats({count}, 1);
    if (one_in(4)) spec.expert_scale = floats({count}, 1);
    if (one_in(2)) spec.shared = experts(1, hidden);
    if (spec.shared && one_in(2)) spec.shared_gate = floats({1, hidden}, 0.05);
    return spec;
  }

  std::vector<std::int64_t> permutation(std::int64_t count) {
    std::vector<std::int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), engine_);
    return order;
  }

 private:
  Routing routing() {
    Routing routing{.score = among({Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus}),
                    .normalize = one_in(2),
                    .norm_min = among({0.0F, 0.5F}),
                    .norm_eps = among({0.0F, 1e-20F, 0.1F}),
                    .scale = among({1.0F, 2.5F}),
                    .num_groups = among({1, 1, 2, 3})};
    const int group_size = from(1, 7);
    routing.num_experts = routing.num_groups * group_size;
    routing.top_groups = from(1, routing.num_groups);
    routing.group_top = from(1, group_size);
    routing.top_k = from(1, std::min(6, routing.top_groups * group_size));
    return routing;
  }

  Activation activation() {
    if (one_in(2)) return Activation::named(among({"geglu", "geglu_tanh", "relu2", "situ"}));
    Activation swiglu{.alpha = among({1.0F, 1.702F}), .up_bias = among({0.0F, 1.0F})};
    if (one_in(2)) swiglu.clamp = among({3.0F, 7.0F});
    swiglu.clamp_after = swiglu.clamp && one_in(2);
    return swiglu;
  }

  Tensor bytes(DType dtype, const Dims& shape, int least, int most) {
    std::vector<double> values(Tensor::view(nullptr, dtype, shape).num_elements());
    for (double& value : values) value = from(least, most);
    return make_tensor(dtype, shape, values);
  }

  Tensor matrices(DType format, std::int64_t count, std::int64_t rows, std::int64_t columns) {
    if (values_per_element(format) == 2) return bytes(format, {count, rows, columns / 2}, 0, 255);
    if (format == kF8E4M3) return normal(format, {count, rows, columns}, 3);
    const double deviation = 2 / std::sqrt(columns);
    return one_in(4) ? normal(format, {count, columns, rows}, deviation).transposed()
                     : normal(format, {count, rows, columns}, deviation);
  }

  ExpertsSpec experts(int count, int hidden) {
    const DType format = among({kF32, kF16, kBF16, kF8E4M3, kF8E4M3, kF4E2M1x2, kI4x2});
    const int inner = 32 * from(1, 5);
    ExpertsSpec spec{.activation = activation()};
    const int parts = spec.activation.has_gate() ? 2 : 1;
    spec.gate_up = matrices(format, count, parts * inner, hidden);
    spec.down = matrices(format, count, hidden, inner);
    if (one_in(3)) spec.gate_up_bias = floats({count, parts * inner}, 2);
    if (one_in(3)) spec.down_bias = floats({count, hidden}, 2);
    spec.interleaved = parts == 2 && one_in(4);
    if (size_of(format) > 1) return spec;

    constexpr int kWhole = 1 << 20;
    const bool is_fp8 = format == kF8E4M3;
    const int rows = is_fp8 && !spec.interleaved ? among({1, 32, 128, kWhole}) : 1;
    const int columns = is_fp8 ? among({32, 128, kWhole}) : 32;
    const DType type = format == kF4E2M1x2 || (is_fp8 && one_in(4)) ? kF8E8M0 : float_type();
    const auto scales = [&](int stacked, int height, int width) {
      const Dims shape = {count, stacked * ((height - 1) / rows + 1), (width - 1) / columns + 1};
      return type == kF8E8M0 ? bytes(type, shape, 120, 123) : normal(type, shape, 0.01, 0.04);
    };
    spec.gate_up_scale = scales(parts, inner, hidden);
    spec.down_scale = scales(1, hidden, inner);
    return spec;
  }

  std::mt19937 engine_;
};

Tensor rows_in(const std::vector<std::int64_t>& order, const Tensor& tensor) {
  Tensor result = Tensor::empty(tensor.dtype, tensor.shape);
  for (std::int64_t i = 0; i < std::ssize(order); ++i) copy(tensor[order[i]], result[i]);
  return result;
}

using PropertyTest = BackendTest;
MOEFUSE_TEST_ON(PropertyTest, every_device());

TEST_P(PropertyTest, AnyLayerMatchesFloat64AndFollowsAPermutationExactly) {
  // On a GPU each layer is a kernel to compile.
  const unsigned layers = backend().is_gpu() ? 12 : 150;
  unsigned ran = 0;
  for (unsigned seed = 0; seed < layers; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Draw draw(seed);
    const LayerSpec spec = draw.layer();
    if (backend().is_gpu() && cuda::why_unsupported(spec)) continue;
    const Layer layer = backend().load(spec);
    const Tensor x = draw.floats({draw.from(1, draw.among({4, 40})), spec.router_width()}, 1);

    const reference::Ids ids = ids_of(run_router(layer, x).ids);
    ASSERT_EQ(reference::check_choice(reference::logits(spec, values_of(x)), spec.routing,
                                      spec.selection_bias, ids),
              std::nullopt);
    const Tensor out = run(layer, x);
    EXPECT_TRUE(backend().is_accurate(out, spec, x, ids));
    const std::vector<std::int64_t> order = draw.permutation(x.shape[0]);
    EXPECT_TRUE(same_bits(run(layer, rows_in(order, x)), rows_in(order, out)));
    ++ran;
  }
  EXPECT_GT(ran, 0U) << "the back end refused every layer";
}

}  // namespace
}  // namespace moefuse::test
