// GGUF's formats on the CPU, with their 8-bit activations.
#include <gmock/gmock.h>
#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/refusal.h"
#include "cpu/int8.h"
#include "cuda/launch/backend.h"
#include "gguf/blocks.h"
#include "numerics/instruction_sets.h"
#include "reference/compare.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using reference::Activations;

// Neither width is a whole number of tasks.
LayerSpec gguf_layer(DType gate_up, DType down) {
  const int hidden = values_per_element(gate_up) == 256 ? 512 : 416;
  const int inner = values_per_element(down) == 256 ? 256 : 160;
  LayerSpec spec = random_layer({.routing = {.num_experts = 3, .top_k = 2},
                                 .hidden = hidden,
                                 .inner = inner,
                                 .biases = DType::kF32},
                                DType::kBF16);
  if (is_gguf(gate_up)) spec.experts.gate_up = random_blocks(gate_up, 3, 2 * inner, hidden, 1);
  if (is_gguf(down)) spec.experts.down = random_blocks(down, 3, hidden, inner, 2);
  return spec;
}

Tensor input_for(const LayerSpec& spec, std::int64_t tokens) {
  return random_input(tokens, spec.experts.hidden_width(), DType::kF32);
}

// 100 tokens give an expert more than one batch.
void expect_accurate(const LayerSpec& spec) {
  const Layer layer(spec);
  const Tensor x = input_for(spec, 100);
  const reference::Ids ids = ids_of(run_router(layer, x).ids);
  const reference::Values exact = reference::layer(spec, values_of(x), ids, Activations::kExact);
  const reference::Values rounded = reference::layer(spec, values_of(x), ids, Activations::kInt8);
  for_each_instruction_set([&] {
    const reference::Verdict verdict = reference::judge(values_of(run(layer, x)), exact, rounded);
    EXPECT_EQ(verdict.failure, std::nullopt);
    // All that is left is the odd value that FP32 rounds to the next integer.
    EXPECT_LT(verdict.against_quantised->batch, 2e-4);
    EXPECT_LT(verdict.against_exact.batch, 2e-2);
  });
}

class GgufFormat : public testing::TestWithParam<DType> {};
INSTANTIATE_TEST_SUITE_P(, GgufFormat, testing::ValuesIn(gguf_formats()),
                         [](const auto& test) { return to_string(test.param); });

TEST_P(GgufFormat, IsAccurate) { expect_accurate(gguf_layer(GetParam(), GetParam())); }

TEST(GgufFormats, MayDifferBetweenTheProjections) {
  expect_accurate(gguf_layer(DType::kGgufQ4_K, DType::kGgufQ6_K));
  expect_accurate(gguf_layer(DType::kGgufQ5_K, DType::kBF16));
  expect_accurate(gguf_layer(DType::kBF16, DType::kGgufQ8_0));
}

TEST(GgufFormats, MayDifferBetweenGateAndUp) {
  LayerSpec spec = gguf_layer(DType::kGgufIQ2_XXS, DType::kGgufQ5_0);
  spec.experts.gate_up_bias = std::nullopt;
  spec.experts.gate_up = random_blocks(DType::kGgufIQ2_XXS, 3, 160, 512, 1);
  spec.experts.up = random_blocks(DType::kGgufQ4_1, 3, 160, 512, 3);
  expect_accurate(spec);

  std::swap(spec.experts.gate_up, *spec.experts.up);
  expect_accurate(spec);
  spec.experts.up->shape[2] = 1;
  EXPECT_EQ(refusal([&] { Experts{spec.experts}; }),
            "up: expected shape of the gate = [3, 160, 2], got [3, 160, 1]");
  spec.experts.up = zeros(DType::kBF16, {3, 160, 512});
  EXPECT_EQ(refusal([&] { Experts{spec.experts}; }),
            "up: expected dtype gguf_q4_1, like gate_up, got bfloat16");
}

TEST(GgufFormats, GoWithTheOtherOptions) {
  LayerSpec spec = gguf_layer(DType::kGgufMxfp4, DType::kGgufQ4_0);
  spec.shared = spec.experts;
  spec.shared->activation = Activation::named("relu2");
  spec.shared->gate_up = random_blocks(DType::kGgufQ8_0, 1, 32, 416, 3);
  spec.shared->down = random_blocks(DType::kGgufQ8_0, 1, 416, 32, 4);
  spec.shared->gate_up_bias = spec.shared->down_bias = std::nullopt;
  spec.experts.activation = Activation::named("swigluoai");
  spec.experts.interleaved = true;
  expect_accurate(spec);
}

// The batches visit every width of tile, on both paths.
TEST_P(GgufFormat, GivesTheSameBitsInEveryBatchAndOnAnyThreads) {
  const Layer layer(gguf_layer(GetParam(), GetParam()));
  const Tensor x = input_for(layer.spec(), 40);
  fill(element(x, {1, 5}), kNan);
  fill(element(x, {2, 40}), kInf);
  const int threads = omp_get_max_threads();
  for_each_instruction_set([&] {
    const Tensor out = run(layer, x);
    for (int tokens = 1; tokens <= 12; ++tokens) {
      omp_set_num_threads(tokens % 3 + 1);
      EXPECT_TRUE(same_bits(run(layer, x.slice(0, 0, tokens)), out.slice(0, 0, tokens))) << tokens;
    }
    omp_set_num_threads(threads);
  });
}

TEST_P(GgufFormat, PassesNanOnAndKeepsZeroAtZero) {
  ExpertsSpec spec = gguf_layer(GetParam(), GetParam()).experts;
  spec.gate_up_bias = spec.down_bias = std::nullopt;
  const Tensor x = zeros(DType::kF32, {3, spec.hidden_width()});
  fill(element(x, {1, 37}), kNan);
  fill(element(x, {2, 37}), kInf);
  const Choice choice = {zeros(DType::kI32, {3, 1}), make_tensor(DType::kF32, {3, 1}, {1})};
  for_each_instruction_set([&] {
    const reference::Values out = values_of(run(Experts(spec), x, choice));
    for (std::int64_t h = 0; h < out.columns; ++h) {
      ASSERT_EQ(out(0, h), 0);
      ASSERT_TRUE(std::isnan(out(1, h)));
      ASSERT_FALSE(std::isfinite(out(2, h)));
    }
  });
}

// Row n repeats byte n, so the largest codes meet the largest inputs, which overflows a sum that
// stays in 16 bits for too long. The rows end where unmapped memory starts.
TEST_P(GgufFormat, SumsTheExtremesExactlyAndReadsNothingBeyond) {
  constexpr std::int64_t kRows = 256;
  constexpr std::int64_t kInputs = 6;
  const DType format = GetParam();
  const std::int64_t columns = values_per_element(format);
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  const std::int64_t bytes = kRows * size_of(format);
  const std::int64_t mapped = (bytes / page + 2) * page;
  auto* memory = static_cast<std::uint8_t*>(
      mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_EQ(mprotect(memory + mapped - page, page, PROT_NONE), 0);
  const Tensor blocks = Tensor::view(memory + mapped - page - bytes, format, {kRows, 1});
  for (int n = 0; n < kRows; ++n) {
    std::memset(blocks[n].data, n, size_of(format));
    set_scales(format, static_cast<std::uint8_t*>(blocks[n].data), 1);
  }
  const reference::Values weights = reference::read_values(blocks);

  for_each_instruction_set([&] {
    for (const std::int64_t inputs : {std::int64_t{1}, kInputs}) {
      cpu::Int8Store store;
      store.reset(inputs, columns / cpu::kGroupSize);
      std::vector<const cpu::Int8Group*> rows;
      for (int i = 0; i < inputs; ++i) {
        cpu::quantise(std::vector(columns, i % 2 == 0 ? 1.0F : -1.0F), store[i]);
        rows.push_back(store[i]);
      }
      std::vector<float> out(inputs * kRows);
      cpu::multiply_int8({blocks.data, format, columns, 1}, 0, rows,
                         {out.data(), inputs, kRows, kRows});
      for (int n = 0; n < kRows; ++n) {
        double sum = 0;
        for (const double weight : weights.row(n)) sum += weight;
        for (int i = 0; i < inputs; ++i) {
          ASSERT_NEAR(out[i * kRows + n], i % 2 == 0 ? sum : -sum, 1e-6 * columns) << "byte " << n;
        }
      }
    }
  });
  munmap(memory, mapped);
}

// Several inputs whose codes are small enough have longer sums in 16 bits than one input has.
TEST_P(GgufFormat, SumsAlikeOnEitherSideOfEachLimit) {
  constexpr std::int64_t kRows = 32;
  constexpr std::int64_t kInputs = 4;
  const DType format = GetParam();
  const std::int64_t columns = values_per_element(format);
  const Tensor blocks = Tensor::empty(format, {kRows, 1});
  for (int n = 0; n < kRows; ++n) {
    std::memset(blocks[n].data, n % 2 == 0 ? n : 256 - n, size_of(format));
    set_scales(format, static_cast<std::uint8_t*>(blocks[n].data), 1);
  }
  const auto product = [&](cpu::Int8Inputs inputs) {
    Tensor out = poisoned(DType::kF32, {std::ssize(inputs), kRows});
    cpu::multiply_int8({blocks.data, format, columns, 1}, 0, inputs,
                       {cpu::row_of<float>(out, 0), std::ssize(inputs), kRows, kRows});
    return out;
  };
  for_each_instruction_set([&] {
    for (int code = -127; code <= 127; ++code) {
      cpu::Int8Group group = {};
      group.scale = 1;
      cpu::set_sums(group);
      const std::vector nothing(columns / cpu::kGroupSize, group);
      group.codes.fill(static_cast<std::int8_t>(code));
      cpu::set_sums(group);
      const std::vector input(nothing.size(), group);
      std::vector inputs(kInputs, nothing.data());
      inputs[code & 3] = input.data();
      ASSERT_TRUE(same_bits(product(inputs)[code & 3], product(std::array{input.data()})[0]))
          << code;
    }
  });
}

TEST_P(GgufFormat, IsRefusedByNameOnTheGpu) {
  const std::string reason =
      to_string(GetParam()) + " weights: not implemented on the GPU, only on the CPU";
  EXPECT_EQ(cuda::why_unsupported(gguf_layer(GetParam(), DType::kBF16)), reason);
  EXPECT_EQ(cuda::why_unsupported(gguf_layer(DType::kBF16, GetParam())), reason);
}

TEST(GgufFormats, RefuseWhatDoesNotFit) {
  const auto reason = [](const auto& change) {
    ExpertsSpec spec = gguf_layer(DType::kGgufQ4_K, DType::kGgufQ8_0).experts;
    change(spec);
    return refusal([&] { Experts{spec}; });
  };
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.precise = true; }),
            "precise: not implemented for GGUF formats, whose activations have 8 bits");
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.down.dtype = DType::kGgufQ6_K; }),
            "down: expected I to be whole blocks of 256 for gguf_q6_k weights, got 160");
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.down.shape[2] = 160; }),
            "down: expected shape [E, H, I/32] = [3, 512, 5], got [3, 512, 160]");
  EXPECT_EQ(reason([](ExpertsSpec& s) { s.down_scale = s.down_bias; }),
            "down_scale: expected none with gguf_q8_0 weights, got shape [3, 512]");
  for (const DType other : {DType::kF8E4M3, DType::kI32}) {
    EXPECT_EQ(reason([&](ExpertsSpec& s) {
                s.down = zeros(other, {3, 512, 160});
              }),
              "down: expected dtype gguf_q4_k, like gate_up, got " + to_string(other));
  }
}

}  // namespace
}  // namespace moefuse::test
