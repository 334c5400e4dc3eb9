// The formats and options of the experts, against float64 and for the same bits.
#include <omp.h>

#include <functional>
#include <random>
#include <span>

#include "core/format.h"
#include "numerics/instruction_sets.h"
#include "reference/compare.h"
#include "support/backends.h"
#include "support/gpu.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using enum DType;
using Change = std::function<void(ExpertsSpec&)>;

// No width is a multiple of 128, and H is longer than a panel.
constexpr int kExperts = 5;
constexpr int kHidden = 416;
constexpr int kAll = 1 << 20;
constexpr LayerRecipe kRecipe = {.routing = {.num_experts = kExperts, .top_k = 2},
                                 .hidden = kHidden,
                                 .inner = 160,
                                 .biases = kF32,
                                 .shared_inner = 96};

Tensor random_bytes(DType dtype, const Dims& shape, unsigned first, unsigned count) {
  std::mt19937 engine(shape[1]);
  // Large tensors repeat them, with a prime period.
  std::vector<double> bytes(
      std::min<std::int64_t>(Tensor::view(nullptr, dtype, shape).num_elements(), 1000003));
  for (double& byte : bytes) byte = static_cast<double>(first + engine() % count);
  return make_tensor(dtype, shape, bytes);
}

// New weights of the same widths. `rows` counts within the gate or the up matrix, or is 0 for one
// scale for both.
Change quantised(DType format, DType scale_type, int rows, int columns) {
  return [=](ExpertsSpec& spec) {
    const auto fill_in = [&](Tensor& weights, std::optional<Tensor>& scales, int parts) {
      Dims shape = weights.shape;
      const Dims blocks = {shape[0], rows == 0 ? 1 : parts * ((shape[1] / parts + rows - 1) / rows),
                           (shape[2] + columns - 1) / columns};
      shape[2] /= values_per_element(format);
      // With the seed of the input, each token would be a row of the gate.
      weights = format == kF8E4M3 ? random_normal(format, shape, 20 + parts, 3)
                                  : random_bytes(format, shape, 0, 256);
      const double size = format != kF8E4M3 && values_per_element(format) == 1 ? 1.0 / 16 : 1;
      scales = scale_type == kF8E8M0
                   ? random_bytes(scale_type, blocks, 120, 4)
                   : random_normal(scale_type, blocks, parts, 0.01 * size, 0.03 * size);
    };
    fill_in(spec.gate_up, spec.gate_up_scale, spec.activation.has_gate() ? 2 : 1);
    fill_in(spec.down, spec.down_scale, 1);
  };
}

// After `quantised`. Most are near the middle, as in real files: blocks with a large mean make sums
// that cancel, which BF16 activations cannot follow.
void add_zero_points(ExpertsSpec& spec) {
  spec.gate_up_zero_point = random_bytes(kU8, spec.gate_up_scale.value().shape, 5, 6);
  spec.down_zero_point = random_bytes(kU8, spec.down_scale.value().shape, 5, 6);
  fill(element(*spec.gate_up_zero_point, {0, 1}), 0);
  fill(element(*spec.down_zero_point, {0, 2}), 16);
}

// After MXFP4. Groups of zeros get scales that are far from the others', in the first step of 128
// and in the second. Where they are the larger, the real groups lie outside what FP8 spans.
void spread_scales(ExpertsSpec& spec) {
  const auto clear = [](const Tensor& weights, const Tensor& scales, int first, int end, int byte) {
    fill(weights.slice(1, 16 * first, 16 * end), 0);
    fill(scales.slice(1, first, end), byte);
  };
  for (const auto& [weights, scales] : {std::pair(spec.gate_up, spec.gate_up_scale.value()),
                                        {spec.down, spec.down_scale.value()}}) {
    const int groups = static_cast<int>(scales.shape[2]);
    for (int expert = 0; expert < spec.num_experts(); ++expert) {
      const int first = std::array{1, 0, groups - 1, groups - 1, 0}[expert];
      const int count = expert == 1 ? 4 : 1;
      clear(weights[expert].slice(0, 3, 70), scales[expert].slice(0, 3, 70), first, first + count,
            std::array{158, 0, 0, 158, 0}[expert]);
    }
  }
}

// Gate and up get unlike global scales, and the others have both signs and are subnormal too.
void nvfp4(ExpertsSpec& spec) {
  quantised(kF4E2M1x2, kF32, 1, 16)(spec);
  for (auto* scales : {&spec.gate_up_scale, &spec.down_scale}) {
    *scales = random_normal(kF8E4M3, scales->value().shape, 5, 100);
    fill(element(scales->value(), {0, 1, 1}), 0x1p-9);
  }
  const int parts = spec.activation.has_gate() ? 2 : 1;
  spec.gate_up_global_scale = random_normal(kF32, {spec.num_experts(), parts}, 6, 1e-4, 3e-4);
  spec.down_global_scale = random_normal(kF32, {spec.num_experts()}, 7, 1e-4, 3e-4);
}

Change activation(const char* name) {
  return [=](ExpertsSpec& spec) {
    spec.activation = Activation::named(name);
    if (spec.activation.has_gate()) return;
    spec.gate_up = spec.gate_up.slice(1, 0, spec.expert_width());
    spec.gate_up_bias = spec.gate_up_bias.value().slice(1, 0, spec.expert_width());
  };
}

// The same values, with row `n` of each expert's entry moved to `place(n)`.
Tensor with_rows_moved(const Tensor& tensor,
                       const std::function<std::int64_t(std::int64_t)>& place) {
  Tensor moved = Tensor::empty(tensor.dtype, tensor.shape);
  for (std::int64_t n = 0; n < tensor.shape[1]; ++n) {
    copy(tensor.slice(1, n, n + 1), moved.slice(1, place(n), place(n) + 1));
  }
  return moved;
}

// These two keep the function that the experts compute.
void interleave(ExpertsSpec& spec) {
  const std::int64_t inner = spec.expert_width();
  const auto place = [&](std::int64_t n) { return n % inner * 2 + n / inner; };
  spec.gate_up = with_rows_moved(spec.gate_up, place);
  spec.gate_up_bias = with_rows_moved(spec.gate_up_bias.value(), place);
  if (spec.gate_up_scale) spec.gate_up_scale = with_rows_moved(*spec.gate_up_scale, place);
  if (auto& points = spec.gate_up_zero_point) points = with_rows_moved(*points, place);
  spec.interleaved = true;
}

void transpose(ExpertsSpec& spec) {
  for (Tensor* weights : {&spec.gate_up, &spec.down}) {
    const Tensor stored = Tensor::empty(weights->dtype, weights->transposed().shape).transposed();
    for (std::int64_t i = 0; i < stored.shape[2]; ++i) {
      copy(weights->slice(2, i, i + 1), stored.slice(2, i, i + 1));
    }
    *weights = stored;
  }
}

// As a column shard has them: I is 16 less, and the rows of `down` are no longer adjacent.
void narrow(ExpertsSpec& spec) {
  const std::int64_t inner = spec.expert_width() - 16;
  spec.gate_up = spec.gate_up.slice(1, 0, 2 * inner);
  spec.gate_up_bias = spec.gate_up_bias.value().slice(1, 0, 2 * inner);
  spec.down = spec.down.slice(2, 0, inner);
}

// It too keeps the function.
void part_up(ExpertsSpec& spec) {
  const auto split_off_second_half = [](Tensor& both) {
    const std::int64_t half = both.shape[1] / 2;
    Tensor second = both.slice(1, half, 2 * half);
    both = both.slice(1, 0, half);
    return second;
  };
  spec.up = split_off_second_half(spec.gate_up);
  spec.up_bias = split_off_second_half(spec.gate_up_bias.value());
  if (spec.gate_up_scale) spec.up_scale = split_off_second_half(*spec.gate_up_scale);
  if (auto& points = spec.gate_up_zero_point) spec.up_zero_point = split_off_second_half(*points);
  if (auto& scales = spec.gate_up_global_scale)
    spec.up_global_scale = split_off_second_half(*scales);
}

void drop_gate_bias(ExpertsSpec& spec) { spec.gate_up_bias.reset(); }

void keep_16_bits(ExpertsSpec& spec) {
  spec.precise = true;
  spec.activations.reset();
}

void ask_for_fp8(ExpertsSpec& spec) { spec.activations = ActivationFormat::kFp8; }

void weigh_input(ExpertsSpec& spec) { spec.weight_on_input = true; }

// The last two of the routed experts.
void add_identities(ExpertsSpec& spec) {
  if (spec.num_experts() == 1) return;
  spec.identity_experts = 2;
  for (Tensor* tensor :
       {&spec.gate_up, &spec.down, &spec.gate_up_bias.value(), &spec.down_bias.value()}) {
    *tensor = tensor->slice(0, 0, kExperts - 2);
  }
}

void change_both(LayerSpec& spec, const std::vector<Change>& changes) {
  for (const Change& change : changes) {
    change(spec.experts);
    change(spec.shared.value());
  }
}

struct Options {
  std::string name;
  std::vector<Change> changes;
  DType format = kBF16;
  std::function<void(LayerSpec&)> finish = [](LayerSpec&) {};

  LayerSpec layer() const {
    LayerSpec spec = random_layer(kRecipe, format);
    change_both(spec, changes);
    finish(spec);
    return spec;
  }
};

void gate_shared(LayerSpec& spec) { spec.shared_gate = random_normal(kF16, {1, kHidden}, 1, 0.05); }

std::vector<Options> chosen_options() {
  const Change mxfp4 = quantised(kF4E2M1x2, kF8E8M0, 1, 32);
  return {
      {"Geglu", {activation("geglu")}},
      {"GegluTanh", {activation("geglu_tanh")}},
      {"Relu2", {activation("relu2")}},
      {"Situ", {activation("situ")}},
      {"WeightOnInput", {weigh_input}},
      {"Identities", {add_identities}},
      {"IdentitiesWithWeightOnInput", {add_identities, weigh_input}},
      {"Fp8BlocksE8m0", {quantised(kF8E4M3, kF8E8M0, 128, 128)}},
      {"Fp8Blocks32", {quantised(kF8E4M3, kF32, 32, 32)}},
      {"Fp8Blocks64", {quantised(kF8E4M3, kF32, 64, 64)}},
      {"Narrow", {narrow}},
      {"NarrowTransposed", {narrow, transpose}},
      {"NarrowFp8", {narrow, quantised(kF8E4M3, kF32, 128, 128)}},
      {"NarrowFp8Blocks64", {narrow, quantised(kF8E4M3, kF32, 64, 64)}},
      {"NarrowFp8Channels", {narrow, quantised(kF8E4M3, kF32, 1, kAll)}},
      {"Int4Groups64", {quantised(kI4x2, kBF16, 1, 64)}},
      {"UpApartWithTheOnlyBias", {part_up, drop_gate_bias}, kF8E4M3},
      {"OutputScale", {}, kF8E4M3, [](LayerSpec& spec) { spec.experts.output_scale = -2.5F; }},
      {"Mxfp8", {quantised(kF8E4M3, kF8E8M0, 1, 32)}},
      {"Fp8Channels", {quantised(kF8E4M3, kBF16, 1, kAll)}},
      {"Fp8Tensors", {quantised(kF8E4M3, kF32, kAll, kAll)}},
      {"Fp8OneScaleForGateAndUp", {quantised(kF8E4M3, kF32, 0, kAll)}},
      {"Fp8WithoutGate", {activation("relu2"), quantised(kF8E4M3, kF32, 128, 128)}},
      {"Fp8Precise", {keep_16_bits}, kF8E4M3},
      {"Fp8WeightOnInput", {weigh_input, activation("situ")}, kF8E4M3},
      {"Fp8ChannelsInterleaved", {quantised(kF8E4M3, kF32, 1, kAll), interleave}},
      {"Mxfp4", {mxfp4}},
      {"Mxfp4BesideFp8", {}, kF8E4M3, [=](LayerSpec& spec) { mxfp4(spec.experts); }},
      {"Mxfp4Interleaved", {mxfp4, activation("swigluoai"), interleave}},
      {"Mxfp4WithFp8", {mxfp4, ask_for_fp8}},
      {"Mxfp4WithFp8AndSpreadScales", {mxfp4, spread_scales, ask_for_fp8}},
      {"Mxfp4WithFp8Interleaved", {mxfp4, ask_for_fp8, activation("swigluoai"), interleave}},
      {"Mxfp4WithFp8WithoutGate", {activation("relu2"), mxfp4, ask_for_fp8, weigh_input}},
      {"Mxfp4WithFp8BesideFp8",
       {},
       kF8E4M3,
       [=](LayerSpec& spec) {
         mxfp4(spec.experts);
         ask_for_fp8(spec.experts);
       }},
      {"Int4", {quantised(kI4x2, kBF16, 1, 32)}},
      {"Int4Groups128", {quantised(kI4x2, kF16, 1, 128)}},
      {"Int4ZeroPoints", {quantised(kI4x2, kBF16, 1, 32), add_zero_points}},
      {"Awq", {quantised(kI4x2, kF16, 1, 128), add_zero_points, part_up}},
      {"Int4RowsWithZeroPoints", {quantised(kI4x2, kF32, 1, kAll), add_zero_points, interleave}},
      {"Nvfp4", {nvfp4}},
      {"Nvfp4Interleaved", {nvfp4, interleave, weigh_input}},
      {"Nvfp4WithoutGate", {activation("relu2"), nvfp4}},
      {"Nvfp4BesideFp8", {}, kF8E4M3, [](LayerSpec& spec) { nvfp4(spec.experts); }},
      {"Int8Groups128", {quantised(kU8, kBF16, 1, 128)}},
      {"Transposed", {transpose}},
      {"TransposedWithoutGate", {activation("relu2"), transpose}, kF16},
      {"TransposedAndInterleaved", {interleave, transpose}},
      {"ExpertScale",
       {},
       kF8E4M3,
       [](LayerSpec& spec) { spec.expert_scale = random_normal(kBF16, {kExperts}, 1, 1); }},
      {"SharedGate", {}, kF8E4M3, gate_shared},
      {"SharedOfItsOwnKind",
       {},
       kBF16,
       [=](LayerSpec& spec) {
         mxfp4(spec.experts);
         activation("relu2")(spec.shared.value());
         gate_shared(spec);
       }},
  };
}

// So a format has a test as soon as it has a row.
std::vector<Options> options() {
  std::vector<Options> all = chosen_options();
  for (const Format& format : kFormats) {
    if (format.scales != Scales::kInTensor || find_format(format.code) != &format) continue;
    all.push_back({"Rows_" + to_string(format.code), {quantised(format.code, kF32, 1, kAll)}});
  }
  return all;
}

using OptionsTest = TableTest<Options>;
MOEFUSE_TEST_TABLE(OptionsTest, options(), {{"cpu"}});
INSTANTIATE_TEST_SUITE_P(F32, OptionsTest,
                         cases<Options>({{"Transposed", {transpose}, kF32}}, {{"cpu"}}),
                         testing::PrintToStringParamName());

TEST_P(OptionsTest, MatchFloat64WithTheSameBitsInEveryTile) {
  const LayerSpec spec = row().layer();
  const Layer layer(spec);
  const Tensor x = random_input(70, kHidden, kF32);
  const reference::Values expected = reference::layer(
      spec, values_of(x), ids_of(run_router(layer, x).ids), reference::Activations::kExact);
  const int threads = omp_get_max_threads();
  for_each_instruction_set([&] {
    const Tensor out = run(layer, x);
    EXPECT_LT(reference::relative_error(values_of(out), expected).worst_token, 1e-5);
    omp_set_num_threads(1);
    for (std::int64_t tokens = 1; tokens <= 7; ++tokens) {
      EXPECT_TRUE(same_bits(run(layer, x.slice(0, 3, 3 + tokens)), out.slice(0, 3, 3 + tokens)))
          << tokens;
    }
    omp_set_num_threads(threads);
  });
}

using GpuOptionsTest = TableTest<Options>;
MOEFUSE_TEST_TABLE(GpuOptionsTest, options(), {gpu_backends().front()});

// The batch runs in pairs of blocks, and the parts reach every width of tile without them.
TEST_P(GpuOptionsTest, MatchFloat64WithTheSameBitsInEveryTile) {
  const LayerSpec spec = row().layer();
  const Layer layer = backend().load(spec);
  const Tensor x = random_input(400, kHidden, kF32);
  const Tensor out = run(layer, x);
  EXPECT_TRUE(backend().is_accurate(out, spec, x, ids_of(run_router(layer, x).ids)));
  for (const std::int64_t tokens : {1, 7, 30, 60, 190}) {
    EXPECT_TRUE(same_bits(run(layer, x.slice(0, 3, 3 + tokens)), out.slice(0, 3, 3 + tokens)))
        << tokens;
  }
  // Copies of one token keep the blocks in pairs, and leave the other experts with narrow tiles.
  constexpr std::int64_t kDistinct = 12;
  for (std::int64_t token = kDistinct; token < x.shape[0]; ++token) {
    copy(x.slice(0, 0, 1), x.slice(0, token, token + 1));
  }
  EXPECT_TRUE(same_bits(run(layer, x).slice(0, 0, kDistinct), out.slice(0, 0, kDistinct)));
}

using BothKernelsTest = TableTest<Options>;
MOEFUSE_TEST_TABLE(BothKernelsTest, options(), {gpu_backends().front()});

TEST_P(BothKernelsTest, GiveTheSameBitsWithBf16Activations) {
  if (const auto reason = why_skip_hopper()) GTEST_SKIP() << *reason;
  LayerSpec spec = row().layer();
  change_both(spec, {keep_16_bits});
  const Tensor x = random_input(150, kHidden, kF32);
  const Tensor expected = run(backend().load(spec), x);
  for (const char* architecture : {"sm_80", "sm_89"}) {
    setenv("MOEFUSE_ARCH", architecture, 1);
    const Layer layer = backend().load(spec);
    unsetenv("MOEFUSE_ARCH");
    for (const std::int64_t tokens : {1, 30, 100, 150}) {
      EXPECT_TRUE(same_bits(run(layer, x.slice(0, 0, tokens)), expected.slice(0, 0, tokens)))
          << architecture << " at " << tokens;
    }
  }
}

// Shapes that the launch rules treat in ways of their own. Each has the bits of the last size at
// every other.
struct Tiling {
  std::string name;
  LayerRecipe recipe;
  Change format;
  const char* multiprocessors;
  std::vector<std::int64_t> tokens;
  DType input = kF32;
};

std::vector<Tiling> tilings() {
  const Change mxfp4 = quantised(kF4E2M1x2, kF8E8M0, 1, 32);
  const Change fp8 = quantised(kF8E4M3, kF32, 128, 128);
  const Change mxfp4_with_fp8 = [=](ExpertsSpec& spec) {
    mxfp4(spec);
    ask_for_fp8(spec);
  };
  const Change with_strays = [=](ExpertsSpec& spec) {
    mxfp4_with_fp8(spec);
    spread_scales(spec);
  };
  // Where every expert has every token, these fill each main loop's tile, or just overflow it.
  const std::vector<std::int64_t> every_width = {16, 17, 32, 33, 64, 65, 96, 97, 129};
  const auto shape = [](int experts, int top_k, int hidden, int inner, int shared = 0) {
    return LayerRecipe{.routing = {.num_experts = experts, .top_k = top_k},
                       .hidden = hidden,
                       .inner = inner,
                       .biases = kF32,
                       .shared_inner = shared};
  };
  return {{"SplitDown", shape(3, 2, 256, 1152), mxfp4, "10", {1, 2, 8, 9}},
          {"SplitGateUp", shape(3, 2, 1312, 160), mxfp4, "10", {1, 2, 9}},
          {"QuartersOfNibbles", shape(3, 1, 416, 160), mxfp4, "10", {1, 2, 9}},
          {"QuartersOfBytes", shape(3, 1, 416, 96, 96), quantised(kI8, kBF16, 1, 32), "10", {1, 9}},
          {"SplitFp8", shape(3, 1, 1120, 96, 112), fp8, "", {1, 2, 7, 64}},
          {"SplitBf16", shape(3, 1, 1056, 96, 112), [](ExpertsSpec&) {}, "", {1, 2, 7, 64}},
          {"RunsOfInt4", shape(6, 2, 1184, 96), quantised(kI4x2, kBF16, 1, 32), "2", {1, 9, 200}},
          {"RunsOfMxfp4WithFp8", shape(6, 2, 1184, 96), mxfp4_with_fp8, "2", {1, 9, 200, 400}},
          {"WidthsOfMxfp4", shape(2, 2, 288, 160), mxfp4, "2", every_width},
          {"WidthsOfMxfp4WithFp8", shape(2, 2, 288, 160), mxfp4_with_fp8, "2", every_width},
          {"WidthsWithStrays", shape(2, 2, 288, 160), with_strays, "2", every_width},
          {"RunsOfFp8", shape(6, 2, 1184, 96, 96), fp8, "2", {1, 9, 200, 400}},
          {"RouterTiles", shape(134, 1, 352, 32), mxfp4, "5", {1, 33, 101}, kBF16}};
}

using GpuTilingTest = TableTest<Tiling>;
MOEFUSE_TEST_TABLE(GpuTilingTest, tilings(), {gpu_backends().front()});

// Its short tiles and many scales keep the memory busy, so a stage that is released early shows.
Tiling narrow_shard() {
  return {"NarrowShard",
          {.routing = {.num_experts = 192, .top_k = 8}, .hidden = 7168, .inner = 256},
          quantised(kI4x2, kBF16, 1, 32),
          "",
          {1, 8, 32, 63, 64}};
}
INSTANTIATE_TEST_SUITE_P(Full, GpuTilingTest,
                         cases<Tiling>({narrow_shard()}, {gpu_backends().front()}),
                         testing::PrintToStringParamName());

TEST_P(GpuTilingTest, KeepsTheBits) {
  LayerSpec spec = random_layer(row().recipe, kBF16);
  row().format(spec.experts);
  if (spec.shared) row().format(*spec.shared);
  setenv("MOEFUSE_MULTIPROCESSORS", row().multiprocessors, 1);
  const Layer layer = backend().load(spec);
  unsetenv("MOEFUSE_MULTIPROCESSORS");
  const Tensor x = random_input(row().tokens.back(), row().recipe.hidden, row().input);
  const Tensor out = run(layer, x);
  EXPECT_TRUE(backend().is_accurate(out, spec, x, ids_of(run_router(layer, x).ids)));
  for (const std::int64_t tokens : std::span(row().tokens).first(row().tokens.size() - 1)) {
    EXPECT_TRUE(same_bits(run(layer, x.slice(0, 0, tokens)), out.slice(0, 0, tokens))) << tokens;
  }
}

using StorageTest = BackendTest;
MOEFUSE_TEST_ON(StorageTest, every_device());

// The matrices of the shared expert are square, so their shape cannot tell how they are stored.
TEST_P(StorageTest, DoesNotChangeTheBits) {
  LayerRecipe recipe = kRecipe;
  recipe.hidden = recipe.shared_inner;
  const Tensor x = random_input(9, recipe.hidden, kF32);
  const auto expect_same = [&](const LayerSpec& spec, const std::vector<Change>& changes) {
    LayerSpec changed = spec;
    change_both(changed, changes);
    for_each_instruction_set([&] {
      EXPECT_TRUE(same_bits(run(backend().load(changed), x), run(backend().load(spec), x)));
    });
  };
  LayerSpec spec = random_layer(recipe, kBF16);
  expect_same(spec, {interleave});
  expect_same(spec, {transpose});
  expect_same(spec, {interleave, transpose});
  expect_same(spec, {part_up});
  expect_same(spec, {transpose, part_up});
  expect_same(random_layer(recipe, kF8E4M3), {part_up});
  change_both(spec, {quantised(kF4E2M1x2, kF8E8M0, 1, 32)});
  expect_same(spec, {interleave});
  expect_same(spec, {part_up});
  spec = random_layer(recipe, kBF16);
  change_both(spec, {nvfp4});
  expect_same(spec, {interleave});
  expect_same(spec, {part_up});
}

}  // namespace
}  // namespace moefuse::test
