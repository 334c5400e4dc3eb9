// What can be known of the real kernels without a GPU.
#include <gmock/gmock.h>

#include <cmath>
#include <regex>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/presets.h"
#include "cuda/backend.h"
#include "cuda/jit_fixture.h"

namespace moefuse::cuda {
namespace {

using testing::HasSubstr;
using testing::Not;

void expect_clean_build(const LayerSpec& spec, DType input) {
  const std::regex spills(R"((\d+) bytes stack frame, (\d+) bytes spill stores)");
  for (const Binary& binary : compile(programs(spec, input))) {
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

TEST_P(PresetKernels, CompileWithoutSpillsOrSerialisedWgmma) {
  for (const DType input : {DType::kBF16, DType::kF16, DType::kF32}) {
    expect_clean_build(checkpoint::preset_shapes(GetParam()), input);
  }
}

INSTANTIATE_TEST_SUITE_P(, PresetKernels, testing::ValuesIn(checkpoint::preset_names()),
                         [](const auto& test) {
                           return std::regex_replace(test.param, std::regex("-"), "_");
                         });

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

TEST(Programs, AreRefusedByNameForWhatTheKernelsLack) {
  const LayerSpec spec = checkpoint::preset_shapes("deepseek-v3");
  EXPECT_EQ(why_unsupported(spec), std::nullopt);

  LayerSpec precise = spec;
  precise.experts.precise = true;
  EXPECT_THAT(why_unsupported(precise).value_or(""), HasSubstr("precise"));

  LayerSpec wide = spec;
  wide.shared->gate_up.dtype = DType::kF32;
  EXPECT_THAT(why_unsupported(wide).value_or(""), HasSubstr("shared.gate_up"));

  LayerSpec ragged = spec;
  ragged.experts.down.strides[1] += 1;
  EXPECT_THAT(why_unsupported(ragged).value_or(""), HasSubstr("multiples of 16 bytes"));
}

}  // namespace
}  // namespace moefuse::cuda
