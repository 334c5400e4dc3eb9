// What is particular to the CPU: its instruction sets, its FP32 activations and its chunks.
#include <array>
#include <cmath>
#include <random>
#include <span>

#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/simd/rows.h"
#include "numerics/instruction_sets.h"
#include "reference/compare.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using InstructionSetTest = BackendTest;
MOEFUSE_TEST_ON(InstructionSetTest, cpu_backends());

constexpr LayerRecipe kRaggedLayer = {.routing = {.num_experts = 5, .top_k = 2},
                                      .hidden = 416,
                                      .inner = 160,
                                      .input = DType::kF32,
                                      .biases = DType::kF32,
                                      .shared_inner = 32};

TEST_P(InstructionSetTest, KeepsActivationsInFp32) {
  const LayerSpec spec = random_layer(kRaggedLayer, backend().format);
  const Layer layer(spec);
  const Tensor x = random_input(20, kRaggedLayer.hidden, kRaggedLayer.input);
  for_each_instruction_set([&] {
    const reference::Values expected = reference::layer(
        spec, values_of(x), ids_of(run_router(layer, x).ids), reference::Activations::kExact);
    EXPECT_LT(reference::relative_error(values_of(run(layer, x)), expected).worst_token, 1e-5);
  });
}

// The shared expert gets every token, so this visits every width of tile.
TEST_P(InstructionSetTest, GivesTheSameBitsInEveryTile) {
  const Layer layer(random_layer(kRaggedLayer, backend().format));
  const Tensor x = random_input(70, kRaggedLayer.hidden, kRaggedLayer.input);
  fill(element(x, {1, 0}), -kNan);
  fill(element(x, {1, 16}), kNan);
  for_each_instruction_set([&] {
    const Tensor out = run(layer, x);
    for (std::int64_t tokens = 1; tokens <= 13; ++tokens) {
      EXPECT_TRUE(same_bits(run(layer, x.slice(0, 0, tokens)), out.slice(0, 0, tokens))) << tokens;
    }
  });
}

// Subnormals, infinities and NaN among them. Row n holds code n, and zeros.
TEST_P(InstructionSetTest, DecodesEveryCode) {
  constexpr std::int64_t kColumns = 80;
  const DType format = backend().format;
  const std::int64_t bytes = size_of(format);
  const std::int64_t rows = bytes == 1 ? 1 << 8 : 1 << 16;
  const Tensor matrix = zeros(format, {rows, kColumns});
  for (std::int64_t n = 0; n < rows; ++n) {
    // Of an F32, these are the top two bytes.
    auto* end = static_cast<std::uint8_t*>(element(matrix, {n, n % kColumns}).data) + bytes;
    end[-1] = n & 0xFF;
    if (bytes > 1) end[-2] = n >> 8;
  }
  const reference::Values expected = values_of(matrix);
  const Tensor ones = make_tensor(DType::kF32, {kColumns}, {1});
  const std::array inputs = {static_cast<const float*>(ones.data)};
  const cpu::Weights weights{matrix.data, format, kColumns, kColumns, inputs[0], 0};

  for_each_instruction_set([&] {
    std::vector<float> out(rows);
    cpu::multiply({weights, 0, rows, inputs, out.data(), rows});
    for (std::int64_t n = 0; n < rows; ++n) {
      const double value = expected(n, n % kColumns);
      ASSERT_TRUE(std::isnan(value) ? std::isnan(out[n]) : out[n] == value)
          << "row " << n << " gives " << out[n] << ", not " << value;
    }
  });
}

// Row n holds byte n at place n % 16 of its second block, whose scale is E8M0 code n.
TEST(CpuNibbles, DecodeEveryCodeAndScale) {
  constexpr std::int64_t kRows = 256;
  constexpr std::int64_t kColumns = 64;
  const std::vector<double> e2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const std::vector<double> int4 = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  const Tensor scales = make_tensor(DType::kF8E8M0, {kRows, 2}, {127});
  const Tensor picks = make_tensor(DType::kF32, {2, kColumns}, {0});
  for (std::int64_t i = 0; i < kColumns; ++i) fill(element(picks, {i % 2, i}), 1);
  const std::array inputs = {static_cast<const float*>(picks[0].data),
                             static_cast<const float*>(picks[1].data)};

  for (const DType format : {DType::kF4E2M1x2, DType::kI4x2}) {
    const Tensor matrix =
        make_tensor(format, {kRows, kColumns / 2}, {format == DType::kI4x2 ? 136.0 : 0.0});
    for (int n = 0; n < kRows; ++n) {
      fill(element(matrix, {n, 16 + n % 16}), n);
      // The largest scales would overflow.
      fill(element(scales, {n, 1}), n > 250 && n < 255 ? 250 : n);
    }
    const reference::Values decoded = values_of(matrix);
    const reference::Values scale = values_of(scales);
    ASSERT_EQ(scale(0, 1), 0x1p-127);
    for_each_instruction_set([&] {
      std::vector<float> out(2 * kRows);
      cpu::multiply(
          {{matrix.data, format, kColumns, kColumns / 2, scales.data, 2, DType::kF8E8M0, {1, 32}},
           0,
           kRows,
           inputs,
           out.data(),
           kRows});
      for (int n = 0; n < kRows; ++n) {
        for (const int high : {0, 1}) {
          const double value = (format == DType::kI4x2 ? int4 : e2m1)[high == 0 ? n % 16 : n / 16];
          const float result = out[high * kRows + n];
          ASSERT_EQ(decoded(n, 32 + 2 * (n % 16) + high), value);
          ASSERT_TRUE(n == 255 ? std::isnan(result) : result == value * scale(n, 1))
              << to_string(format) << " row " << n << " gives " << result;
        }
      }
    });
  }
}

struct ScaledCase {
  DType codes;
  DType scales;
  ScaleBlock block;
  bool has_zero_points = false;
};

// Every byte is as likely as any other, but for FP8's NaN.
Tensor random_codes(DType dtype, const Dims& shape, unsigned count = 256) {
  Tensor codes = Tensor::empty(dtype, shape);
  std::mt19937 engine(count);
  for (std::uint8_t& byte : std::span(static_cast<std::uint8_t*>(codes.data), codes.num_bytes())) {
    byte = engine() % count;
    if (dtype == DType::kF8E4M3 && byte % 128 == 127) --byte;
  }
  return codes;
}

void expect_right_in_long_rows(const ScaledCase& format) {
  constexpr std::int64_t kRows = 37;
  constexpr std::int64_t kInputs = 7;
  const int packing = values_per_element(format.codes);
  const std::int64_t columns = 2048 + 256 + 64 + 16 * packing;
  const auto [block_rows, block_columns] = format.block;
  const Dims blocks = {cpu::ceil_div(kRows, block_rows), cpu::ceil_div(columns, block_columns)};
  const Tensor codes = random_codes(format.codes, {kRows, columns / packing});
  const Tensor scales =
      format.scales == DType::kF8E8M0
          ? make_tensor(format.scales, blocks, {125, 127, 126, 128, 124, 129, 127})
          : random_normal(format.scales, blocks, 1, 1);
  const Tensor points = random_codes(DType::kU8, blocks, 128);
  const auto* zero_points = format.has_zero_points ? cpu::row_of<std::uint8_t>(points, 0) : nullptr;
  const cpu::Weights weights{codes.data,  format.codes, columns,       columns / packing,
                             scales.data, blocks[1],    format.scales, format.block,
                             false,       zero_points};
  const Tensor x = random_normal(DType::kF32, {kInputs, columns}, 2, 1);
  std::vector<const float*> inputs(kInputs);
  for (int i = 0; i < kInputs; ++i) inputs[i] = cpu::row_of<float>(x, i);

  const reference::Values code = values_of(codes);
  const reference::Values scale = values_of(scales);
  reference::Values expected = values_of(zeros(DType::kF32, {kInputs, kRows}));
  for (std::int64_t n = 0; n < kRows; ++n) {
    for (std::int64_t k = 0; k < columns; ++k) {
      const std::int64_t block = n / block_rows * blocks[1] + k / block_columns;
      const double shift = format.has_zero_points ? 8 - zero_points[block] : 0;
      for (int i = 0; i < kInputs; ++i) {
        expected.values[i * kRows + n] += (code(n, k) + shift) * scale.values[block] * inputs[i][k];
      }
    }
  }
  for_each_instruction_set([&] {
    const auto product = [&](std::int64_t count) {
      Tensor out = poisoned(DType::kF32, {count, kRows});
      cpu::multiply(
          {weights, 0, kRows, std::span(inputs).first(count), cpu::row_of<float>(out, 0), kRows});
      return out;
    };
    const Tensor all = product(kInputs);
    EXPECT_LT(reference::relative_error(values_of(all), expected).worst_token, 1e-5);
    for (int count = 1; count < kInputs; ++count) {
      EXPECT_TRUE(same_bits(product(count), all.slice(0, 0, count))) << count;
    }
  });
}

// Rows are longer than the scales that are read at once, and end in part of a vector of codes.
TEST(CpuScales, ReachTheirOwnWeightsInLongRows) {
  using enum DType;
  for (const ScaledCase& format :
       std::initializer_list<ScaledCase>{{kF8E4M3, kF32, {32, 128}},
                                         {kF8E4M3, kF8E8M0, {1, 32}},
                                         {kI8, kBF16, {1, 2384}},
                                         {kI8, kF16, {37, 64}},
                                         {kF4E2M1x2, kF8E8M0, {1, 32}},
                                         {kF4E2M1x2, kF8E4M3, {1, 16}},
                                         {kI4x2, kBF16, {1, 32}},
                                         {kI4x2, kF16, {1, 32}, true},
                                         {kI4x2, kF32, {1, 128}, true}}) {
    SCOPED_TRACE(to_string(format.codes) + " with " + to_string(format.scales));
    expect_right_in_long_rows(format);
  }
}

// Each token has a quarter of a megabyte of expert outputs, so these take two chunks.
TEST(CpuChunks, LeaveNoSeamAndWorkInPlace) {
  constexpr std::int64_t kTokens = 1001;
  const LayerRecipe recipe{
      .routing = {.num_experts = 32, .top_k = 32}, .hidden = 2048, .inner = 32};
  const LayerSpec spec = random_layer(recipe, DType::kBF16);
  const Layer layer(spec);
  const Tensor x = random_input(kTokens, recipe.hidden, recipe.input);
  const Tensor out = random_input(kTokens, recipe.hidden, recipe.input);
  layer(out, out);
  for (const std::int64_t first : {std::int64_t{0}, kTokens / 2 - 4, kTokens - 8}) {
    EXPECT_TRUE(
        same_bits(run(layer, x.slice(0, first, first + 8)), out.slice(0, first, first + 8)));
  }
  const Choice choice = run_router(layer, x);
  EXPECT_TRUE(same_bits(run(Experts(spec.experts), x, choice), out));

  const Choice record = {poisoned(DType::kI32, choice.ids.shape),
                         poisoned(DType::kF32, choice.ids.shape)};
  layer.route(out, record, {}, {.router_input = x, .replay = choice.ids});
  EXPECT_TRUE(same_bits(record.weights, choice.weights));
}

}  // namespace
}  // namespace moefuse::test
