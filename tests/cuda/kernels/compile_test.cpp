// What can be known of the real kernels without a GPU.
#include <gmock/gmock.h>

#include <cmath>
#include <regex>
#include <set>
#include <string>
#include <vector>

#include "core/fields.h"
#include "cuda/jit/jit_fixture.h"
#include "cuda/launch/backend.h"
#include "cuda/launch/configs.h"
#include "cuda/launch/peers.h"
#include "presets/presets.h"

namespace moefuse::cuda {
namespace {

using testing::HasSubstr;
using testing::Not;

void expect_clean_build(const std::vector<Program>& all) {
  const std::regex spills(R"((\d+) bytes stack frame, (\d+) bytes spill stores)");
  for (const Binary& binary : compile(all)) {
    int kernels = 0;
    for (std::sregex_iterator match(binary.log.begin(), binary.log.end(), spills), end;
         match != end; ++match, ++kernels) {
      EXPECT_EQ(match->str(), "0 bytes stack frame, 0 bytes spill stores") << binary.log;
    }
    EXPECT_GT(kernels, 0) << binary.log;
    // ptxas starts so when it serialises wgmma, and when it ignores setmaxnreg.
    EXPECT_THAT(binary.log, Not(HasSubstr("Potential Performance Loss")));
    EXPECT_THAT(binary.log, Not(HasSubstr("serialized")));
    EXPECT_THAT(binary.log, Not(HasSubstr("warning")));
  }
}

class PresetKernels : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const auto reason = why_skip_nvrtc()) GTEST_SKIP() << *reason;
  }
};
using FullPresetKernels = PresetKernels;

TEST_P(PresetKernels, CompileWithoutSpillsOrSerialisedWgmma) {
  expect_clean_build(programs(checkpoint::preset_shapes(GetParam()), DType::kBF16));
}

TEST_P(FullPresetKernels, CompileForOtherInputsWithoutSpillsOrSerialisedWgmma) {
  for (const DType input : {DType::kF16, DType::kF32}) {
    expect_clean_build(programs(checkpoint::preset_shapes(GetParam()), input));
  }
}

std::string preset_name(const testing::TestParamInfo<std::string>& test) {
  return std::regex_replace(test.param, std::regex("-"), "_");
}

const auto kPresets = testing::ValuesIn(checkpoint::preset_names());
INSTANTIATE_TEST_SUITE_P(, PresetKernels, kPresets, preset_name);
INSTANTIATE_TEST_SUITE_P(, FullPresetKernels, kPresets, preset_name);

// A layer of DeepSeek-V4-Flash's shape, with its routed experts in another format.
struct OtherFormat {
  std::string name;
  DType weights;
  // For groups of 32 in a row.
  std::optional<DType> scales = {};
  bool precise = false;
  bool transposed = false;
  bool zero_points = false;
  std::optional<ActivationFormat> activations = {};

  friend std::ostream& operator<<(std::ostream& stream, const OtherFormat& format) {
    return stream << format.name;
  }
};

LayerSpec layer_in(const OtherFormat& format) {
  LayerSpec spec = checkpoint::preset_shapes("deepseek-v4-flash");
  const auto change = [&](Tensor& weights, std::optional<Tensor>& scales) {
    const auto [experts, rows, depth] =
        std::array{weights.shape[0], weights.shape[1], weights.shape[2]};
    weights = format.transposed
                  ? Tensor::view(nullptr, format.weights, {experts, depth, rows}).transposed()
                  : Tensor::view(nullptr, format.weights,
                                 {experts, rows, depth / values_per_element(format.weights)});
    if (!format.precise) scales.reset();
    const int group = format.scales == DType::kF8E4M3 ? 16 : 32;
    if (format.scales)
      scales = Tensor::view(nullptr, *format.scales, {experts, rows, depth / group});
  };
  change(spec.experts.gate_up, spec.experts.gate_up_scale);
  change(spec.experts.down, spec.experts.down_scale);
  if (format.zero_points) spec.experts.gate_up_zero_point = spec.experts.gate_up_scale;
  spec.experts.precise = format.precise;
  spec.experts.activations = format.activations;
  spec.experts.interleaved = format.transposed;
  return spec;
}

// With the presets' FP8 and MXFP4, this reaches each main loop.
const OtherFormat kBf16 = {"Bf16", DType::kBF16};
const auto kOtherFormats = testing::Values(
    kBf16,
    OtherFormat{.name = "Awq", .weights = DType::kI4x2, .scales = DType::kF16, .zero_points = true},
    OtherFormat{.name = "TransposedF16", .weights = DType::kF16, .transposed = true},
    OtherFormat{.name = "Precise", .weights = DType::kF8E4M3, .precise = true},
    OtherFormat{"Mxfp4", DType::kF4E2M1x2, DType::kF8E8M0},
    OtherFormat{.name = "Mxfp4WithFp8",
                .weights = DType::kF4E2M1x2,
                .scales = DType::kF8E8M0,
                .activations = ActivationFormat::kFp8},
    OtherFormat{"Nvfp4", DType::kF4E2M1x2, DType::kF8E4M3},
    OtherFormat{"Int8", DType::kI8, DType::kF16}, OtherFormat{"Int4", DType::kI4x2, DType::kBF16});

class FormatKernels : public testing::TestWithParam<OtherFormat> {
 protected:
  void SetUp() override {
    if (const auto reason = why_skip_nvrtc()) GTEST_SKIP() << *reason;
  }
};
using FullFormatKernels = FormatKernels;

INSTANTIATE_TEST_SUITE_P(, FormatKernels, testing::Values(kBf16),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, FullFormatKernels, kOtherFormats, testing::PrintToStringParamName());

TEST_P(FormatKernels, CompileWithoutSpillsOrSerialisedWgmma) {
  expect_clean_build(programs(layer_in(GetParam()), DType::kBF16));
}

const std::vector kOtherArchitectures = {"sm_80", "sm_86", "sm_89", "sm_100", "sm_120", "sm_121"};

void expect_clean_builds_on(const std::vector<const char*>& architectures, const LayerSpec& spec) {
  for (const char* name : architectures) {
    SCOPED_TRACE(name);
    const Target target = target_named(name, "");
    expect_clean_build(programs(spec, DType::kBF16, target));
    expect_clean_build({ops_program(target)});
  }
}

TEST_P(FullFormatKernels, CompileForEveryArchitectureWithoutSpills) {
  expect_clean_build(programs(layer_in(GetParam()), DType::kBF16));
  expect_clean_builds_on(kOtherArchitectures, layer_in(GetParam()));
}

TEST(OtherArchitectures, CompileWithoutSpills) {
  if (const auto reason = why_skip_nvrtc()) GTEST_SKIP() << *reason;
  expect_clean_builds_on({"sm_80", "sm_120"}, checkpoint::preset_shapes("qwen3-30b"));
}

TEST(RouteKernel, CompilesForEachTypeOfLogitsWithoutSpills) {
  if (const auto reason = why_skip_nvrtc()) GTEST_SKIP() << *reason;
  const Routing routing = checkpoint::preset_shapes("deepseek-v3").routing;
  const RoutingConfig config = {routing, Logits::kGiven, true};
  expect_clean_build({route_logits_program(config, DType::kF32, kHopper),
                      route_logits_program(config, DType::kBF16, target_named("sm_80", "")),
                      route_logits_program(config, DType::kF16, target_named("sm_120", ""))});
}

TEST(FullOtherArchitectures, CompileWithoutSpills) {
  if (const auto reason = why_skip_nvrtc()) GTEST_SKIP() << *reason;
  expect_clean_builds_on(kOtherArchitectures, checkpoint::preset_shapes("qwen3-30b"));
}

TEST(FullOtherArchitectures, FitTheLargestRouterIn99Kilobytes) {
  if (const auto reason = why_skip_nvrtc()) GTEST_SKIP() << *reason;
  LayerSpec spec = checkpoint::preset_shapes("qwen3-30b");
  spec.routing = {.num_experts = kMaxExperts, .top_k = kMaxTopK};
  for_each_tensor(spec, [](const std::string&, Tensor& tensor) { tensor.shape[0] = kMaxExperts; });
  EXPECT_NO_THROW(compile(programs(spec, DType::kBF16, target_named("sm_86", ""))[0]));
}

TEST(PeerKernels, CompileWithoutSpillsOrSerialisedWgmma) {
  if (const auto reason = why_skip_nvrtc()) GTEST_SKIP() << *reason;
  constexpr int kRanks = 8;
  LayerSpec shard = checkpoint::preset_shapes("deepseek-v3");
  shard.experts.gate_up.shape[0] /= kRanks;
  for (auto* scales : {&shard.experts.gate_up_scale, &shard.experts.down_scale}) {
    scales->value().shape[0] /= kRanks;
  }
  shard.experts.down.shape[0] /= kRanks;
  const CallKind call = {DType::kBF16, DType::kBF16, shard.routing.top_k, true};
  expect_clean_build(
      {layer_program(detail::PeerRunner::config(shard, call, kRanks, 4096), kHopper)});
}

std::string all_source(const LayerSpec& spec) {
  std::string text;
  for (const Program& program : programs(spec, DType::kBF16)) text += program.source;
  return text;
}

TEST(Programs, DifferWithEveryActivationParameter) {
  LayerSpec spec = checkpoint::preset_shapes("qwen3-30b");
  std::set<std::string> sources;
  const std::vector<Activation> activations = {{},
                                               {.alpha = std::nextafter(1.0F, 2.0F)},
                                               {.up_bias = 1.0F},
                                               {.clamp = 7.0F},
                                               {.clamp = 10.0F},
                                               {.clamp = 10.0F, .clamp_after = true}};
  for (const Activation& activation : activations) {
    spec.experts.activation = activation;
    sources.insert(all_source(spec));
  }
  EXPECT_EQ(sources.size(), activations.size());
}

}  // namespace
}  // namespace moefuse::cuda
