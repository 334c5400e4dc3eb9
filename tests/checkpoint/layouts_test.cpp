// Each stored tensor ends up in its place in the spec.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "checkpoint/small_model.h"
#include "moefuse/layer.h"
#include "support/gpu.h"

namespace moefuse::checkpoint {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

constexpr std::int64_t kExperts = SmallModel::kExperts;
constexpr std::int64_t kHidden = SmallModel::kHidden;
const std::string kBlock = "model.layers.1.mlp.";

using Names = std::array<std::string, 3>;
const Names kProjections = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"};

void expect_holds(const Tensor& tensor, const SmallModel& model,
                  const std::vector<std::string>& names) {
  std::string expected;
  for (const std::string& name : names) expected += model.tensors.at(name).bytes;
  EXPECT_TRUE(bytes_of(tensor) == expected) << names.front();
}

void expect_expert(const ExpertsSpec& spec, int expert, const SmallModel& model,
                   const std::string& prefix, const Names& names = kProjections) {
  const std::string gate = prefix + names[0];
  const std::string up = prefix + names[1];
  const std::string down = prefix + names[2];
  expect_holds(spec.gate_up[expert], model, {gate, up});
  expect_holds(spec.down[expert], model, {down});
  if (spec.gate_up.dtype != DType::kF8E4M3) return;
  expect_holds(spec.gate_up_scale.value()[expert], model, {gate + "_scale_inv", up + "_scale_inv"});
  expect_holds(spec.down_scale.value()[expert], model, {down + "_scale_inv"});
}

void expect_routed(const LayerSpec& spec, const SmallModel& model, const std::string& block,
                   const Names& names = kProjections) {
  expect_holds(spec.router_weight, model, {block + "gate.weight"});
  for (int e = 0; e < kExperts; ++e) {
    expect_expert(spec.experts, e, model, fmt::format("{}experts.{}.", block, e), names);
  }
}

void expect_stacked(const ExpertsSpec& spec, const SmallModel& model, const std::string& gate_up,
                    const std::string& down) {
  expect_holds(spec.gate_up, model, {gate_up});
  expect_holds(spec.down, model, {down});
  if (spec.gate_up.dtype != DType::kF8E4M3) return;
  expect_holds(spec.gate_up_scale.value(), model, {gate_up + "_scale_inv"});
  expect_holds(spec.down_scale.value(), model, {down + "_scale_inv"});
}

std::vector<float> floats_of(const Tensor& tensor) {
  const auto* const values = static_cast<const float*>(tensor.data);
  return {values, values + tensor.num_elements()};
}

using Format = std::pair<std::string, DType>;
using EachFormat = testing::TestWithParam<Format>;

INSTANTIATE_TEST_SUITE_P(Layouts, EachFormat,
                         testing::Values(Format{"BF16", DType::kBF16}, Format{"F16", DType::kF16},
                                         Format{"F32", DType::kF32},
                                         Format{"F8_E4M3", DType::kF8E4M3}),
                         [](const auto& test) { return test.param.first; });

TEST_P(EachFormat, Qwen3) {
  const SmallModel model("qwen3_moe", GetParam().first);
  const LayerSpec spec = model.save().load(1);
  EXPECT_EQ(spec.experts.gate_up.dtype, GetParam().second);
  EXPECT_EQ(spec.routing, (Routing{.num_experts = 4, .top_k = 2}));
  EXPECT_FALSE(spec.selection_bias || spec.shared);
  expect_routed(spec, model, kBlock);
}

TEST_P(EachFormat, MixtralHasItsUpMatrixInW3) {
  const SmallModel model("mixtral", GetParam().first);
  const LayerSpec spec = model.save().load();
  EXPECT_EQ(spec.routing, (Routing{.num_experts = 4, .top_k = 2, .normalize = true}));
  expect_routed(spec, model, "model.layers.0.block_sparse_moe.",
                {"w1.weight", "w3.weight", "w2.weight"});
}

TEST_P(EachFormat, Granite) {
  const SmallModel model("granitemoe", GetParam().first);
  const LayerSpec spec = model.save().load(1);
  const std::string block = "model.layers.1.block_sparse_moe.";
  EXPECT_EQ(spec.routing, (Routing{.num_experts = 4, .top_k = 2, .normalize = true}));
  expect_holds(spec.router_weight, model, {block + "router.layer.weight"});
  expect_stacked(spec.experts, model, block + "input_linear.weight",
                 block + "output_linear.weight");
}

TEST_P(EachFormat, DeepSeekV3InShards) {
  const SmallModel model("deepseek_v3", GetParam().first, 384);
  const LayerSpec spec = model.save(3).load();
  EXPECT_EQ(spec.routing, (Routing{.num_experts = 4,
                                   .top_k = 2,
                                   .score = Score::kSigmoid,
                                   .normalize = true,
                                   .norm_eps = 1e-20F,
                                   .scale = 1.5F,
                                   .num_groups = 2,
                                   .top_groups = 1}));
  expect_routed(spec, model, kBlock);
  expect_holds(spec.selection_bias.value(), model, {kBlock + "gate.e_score_correction_bias"});
  EXPECT_EQ(spec.shared.value().down.shape, (Dims{1, kHidden, 768}));
  expect_expert(*spec.shared, 0, model, kBlock + "shared_experts.");
}

TEST_P(EachFormat, AsTransformersHoldsThemInMemory) {
  for (const std::string family : {"qwen3_moe", "mixtral", "granitemoe", "deepseek_v3"}) {
    SmallModel model(family, GetParam().first);
    const bool granite = family == "granitemoe";
    const std::string block = granite ? "model.layers.1.block_sparse_moe." : kBlock;
    if (!granite) model.rename("block_sparse_moe", "mlp");
    model.rename("router.layer.", "router.");
    std::erase_if(model.tensors, [](const auto& entry) {
      return entry.first.find(".experts.") != std::string::npos ||
             entry.first.find("_linear.") != std::string::npos;
    });
    model.add_matrix(block + "experts.gate_up_proj", GetParam().first, {kExperts, 256, kHidden});
    model.add_matrix(block + "experts.down_proj", GetParam().first, {kExperts, kHidden, 128});
    expect_stacked(model.save().load(1).experts, model, block + "experts.gate_up_proj",
                   block + "experts.down_proj");
  }
}

TEST(Layouts, Fp8WidthsMayEndInPartOfABlock) {
  const SmallModel model("qwen3_moe", "F8_E4M3", 160);
  const LayerSpec spec = model.save().load(1);
  EXPECT_EQ(spec.experts.gate_up_scale.value().shape, (Dims{kExperts, 4, 2}));
  expect_routed(spec, model, kBlock);
}

TEST(Layouts, ScalesMayLackTheirAxesOfSizeOne) {
  SmallModel model("qwen3_moe", "F8_E4M3");
  for (auto& [name, entry] : model.tensors) std::erase(entry.shape, 1);
  expect_routed(model.save().load(1), model, kBlock);
}

TEST(Layouts, NarrowScalesAndBiasesAreWidened) {
  SmallModel model("deepseek_v3", "F8_E4M3");
  model.tensors[kBlock + "gate.e_score_correction_bias"] = {
      "BF16", {4}, std::string("\x80\x3F\x00\xC0\x00\x00\x40\x3F", 8)};
  model.tensors[kBlock + "experts.3.gate_proj.weight_scale_inv"] = {"F8_E8M0", {1, 2}, "\x7F\x7C"};
  model.tensors[kBlock + "experts.3.up_proj.weight_scale_inv"] = {
      "F16", {1, 2}, "\x01\x3C\x01\xC0"};
  const LayerSpec spec = model.save().load();
  EXPECT_THAT(floats_of(spec.selection_bias.value()), ElementsAre(1.0F, -2.0F, 0.0F, 0.75F));
  EXPECT_THAT(floats_of(spec.experts.gate_up_scale.value()[3]),
              ElementsAre(1.0F, 0.125F, 0x1.004p0F, -0x1.004p1F));
}

TEST(Layouts, GateAndUpKeepTheirOwnScales) {
  SmallModel model("qwen3_moe", "F8_E4M3");
  model.config["norm_topk_prob"] = "true";
  // Each matrix has a 1 in its first corner and zeros elsewhere. The scales are 1, but up's are 4.
  for (auto& [name, entry] : model.tensors) {
    std::ranges::fill(entry.bytes, 0);
    if (entry.format == "F8_E4M3") entry.bytes[0] = 0x38;
    const float scale = name.find("up_proj") == std::string::npos ? 1 : 4;
    if (entry.format == "F32") std::memcpy(entry.bytes.data(), &scale, sizeof scale);
  }
  std::vector<float> x(kHidden, 1.0F);
  const Tensor row = Tensor::view(x.data(), DType::kF32, {1, kHidden});
  Layer::from_pretrained(model.save().folder)(row, row);
  EXPECT_NEAR(x[0], 2.9242, 1e-4);
  EXPECT_EQ(x[1], 0);
}

TEST(Layouts, LayersMayLieUnderAnyOfTheUsualPrefixes) {
  for (const std::string prefix : {"", "model.language_model.", "language_model.model."}) {
    SmallModel model("qwen3_moe");
    model.rename("model.", prefix);
    expect_routed(model.save().load(1), model, prefix + "layers.1.mlp.");
  }
}

TEST(Layouts, DataNeedNotBeAligned) {
  SmallModel model("deepseek_v3", "F32");
  model.misalignment = 1;
  const LayerSpec spec = Layer::from_pretrained(model.save().folder).spec();
  expect_routed(spec, model, kBlock);
}

TEST(Layouts, StackedWeightsAreMappedAndTheFileIsNeverWritten) {
  const SmallModel model("granitemoe");
  const fs::path file = model.save().folder / "model.safetensors";
  const std::string before = read_file(file);
  const Tensor weights = model.load().experts.gate_up;
  if (fs::exists("/proc/self/maps")) {
    EXPECT_THAT(read_file("/proc/self/maps"), testing::HasSubstr(file.string()));
  }
  std::memset(weights.data, 0, weights.num_bytes());
  EXPECT_TRUE(read_file(file) == before);
}

TEST(Layouts, ALayerWhoseExpertsAreCopiedLetsGoOfItsFile) {
  const SmallModel model("deepseek_v3", "F8_E4M3");
  const fs::path file = model.save().folder / "model.safetensors";
  const LayerSpec spec = model.load();
  EXPECT_THAT(read_file("/proc/self/maps"), testing::Not(testing::HasSubstr(file.string())));
  write_file(file, std::string(fs::file_size(file), '\0'));
  expect_routed(spec, model, kBlock);
  expect_holds(spec.selection_bias.value(), model, {kBlock + "gate.e_score_correction_bias"});
  expect_expert(spec.shared.value(), 0, model, kBlock + "shared_experts.");
}

TEST(Layouts, OnlyTheLayersOwnShardsAreNeeded) {
  const SmallModel model("deepseek_v3", "F8_E4M3");
  model.save(2);
  fs::remove(model.folder / "layer2-0.safetensors");
  write_file(model.folder / "layer2-1.safetensors", "half a downl");
  expect_routed(model.load(1), model, kBlock);
  EXPECT_THAT(files_for_layer(model.folder, 2),
              ElementsAre("layer2-0.safetensors", "layer2-1.safetensors"));
  fs::remove(model.folder / "model.safetensors.index.json");
  EXPECT_THAT(files_for_layer(model.folder, 2), ElementsAre("model.safetensors"));
}

TEST(Layouts, AHubCacheOfLinksLoads) {
  const SmallModel model("qwen3_moe");
  const fs::path snapshot = model.save(2).folder / "snapshots" / "main";
  fs::create_directories(snapshot);
  for (const fs::directory_entry& file : fs::directory_iterator(model.folder)) {
    fs::create_symlink("../.." / file.path().filename(), snapshot / file.path().filename());
  }
  expect_routed(load_layer(snapshot, 1, {}), model, kBlock);
}

TEST(Layouts, InspectingGivesShapesWithoutData) {
  const LayerInfo info = inspect_layer(SmallModel("deepseek_v3", "F8_E4M3").save().folder, {});
  EXPECT_EQ(info.family, "deepseek_v3");
  EXPECT_EQ(info.layer, 1);
  EXPECT_EQ(info.shapes.experts.gate_up.shape, (Dims{kExperts, 256, kHidden}));
  EXPECT_EQ(info.shapes.experts.gate_up.data, nullptr);
}

TEST(Layouts, ExpertsAreStackedOnTheGpu) {
  if (const auto why = test::why_skip_gpu()) GTEST_SKIP() << *why;
  const SmallModel model("deepseek_v3", "F8_E4M3");
  const LayerSpec spec = load_layer(model.save(2).folder, 1, Device::cuda());
  EXPECT_EQ(spec.experts.down.device, Device::cuda());
  expect_routed(spec, model, kBlock);
}

}  // namespace
}  // namespace moefuse::checkpoint
