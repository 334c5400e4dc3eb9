#include <fmt/core.h>
#include <gmock/gmock.h>

#include "checkpoint/families/description.h"
#include "checkpoint/small_model.h"
#include "core/refusal.h"

namespace moefuse::checkpoint {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

Routing routing_from(const SmallModel& model, const std::string& config_text) {
  write_file(model.save().folder / "config.json", config_text);
  return model.load().routing;
}

template <typename Error>
std::string refusal_of(const std::string& key, const std::string& value) {
  SmallModel model("deepseek_v3");
  model.config[key] = value;
  std::string message = refusal<Error>([&] { model.save().load(); });
  EXPECT_THAT(message, testing::StartsWith(model.folder.string()));
  return message;
}

TEST(Config, ReadsFilesAsUsersHaveThem) {
  SmallModel model("deepseek_v3");
  const Routing expected = model.save().load().routing;
  model.config["time_step_limit"] = "[0.0, Infinity, -Infinity, NaN]";
  model.config["note"] = R"("a \"NaN\" [[[{ in C:\\")";
  model.config["rope_scaling"] = "null";
  model.config["quantization_config"] = "null";
  model.config["num_experts_per_tok"] = "2.0";
  EXPECT_EQ(routing_from(model, "\xEF\xBB\xBF" + model.config_text()), expected);
  EXPECT_EQ(routing_from(model, fmt::format(R"({{"model_type": "wrapper", "hidden_size": 1152,
                                                 "text_config": {}}})",
                                            model.config_text())),
            expected);
}

TEST(Config, AnAbsentOptionHasItsDefaultAndNullTurnsItOff) {
  SmallModel model("deepseek_v3");
  model.config.erase("routed_scaling_factor");
  const Routing defaults = model.save().load().routing;
  EXPECT_TRUE(defaults.normalize);
  EXPECT_EQ(defaults.scale, 2.5F);

  for (const char* key : {"norm_topk_prob", "n_group", "topk_group", "n_shared_experts"}) {
    model.config[key] = "null";
  }
  std::erase_if(model.tensors,
                [](const auto& entry) { return entry.first.find("shared") != std::string::npos; });
  const LayerSpec spec = model.save().load();
  EXPECT_FALSE(spec.routing.normalize);
  EXPECT_EQ(spec.routing.num_groups, 1);
  EXPECT_FALSE(spec.shared);
}

TEST(Config, AFamilyIgnoresOtherFamiliesKeys) {
  SmallModel model("mixtral");
  model.config.insert({{"norm_topk_prob", "false"}, {"routed_scaling_factor", "3"}});
  EXPECT_EQ(model.save().load().routing,
            (Routing{.num_experts = 4, .top_k = 2, .normalize = true}));
}

TEST(Config, WhatIsNotImplementedIsRefusedByName) {
  const std::string fp8 = R"({"quant_method": "fp8", "weight_block_size": )";
  const std::vector<std::array<std::string, 3>> cases = {
      {"model_type", R"("llama")", R"(step3p5, step3p7, got "llama")"},
      {"hidden_act", R"("gelu")", R"(hidden_act: expected silu or swish, got "gelu")"},
      {"scoring_func", R"("tanh")", R"(scoring_func: expected sigmoid, got "tanh")"},
      {"topk_method", R"("greedy")", R"(topk_method: expected noaux_tc, got "greedy")"},
      {"quantization_config", R"({"quant_method": "hqq"})", R"(compressed-tensors, got "hqq")"},
      {"quantization_config", R"({"bits": 4})", "compressed-tensors, got none"},
      {"quantization_config", fp8 + "[64, 64]}", "[32, 32] or [1, 32], got [64,64]"},
      {"quantization_config", fp8 + R"([128, 128], "activation_scheme": "other"})",
       R"(activation_scheme: expected dynamic or static, got "other")"},
      {"n_routed_experts", "2000000000", "expected 1 to 1024 (the limit), got 2000000000"},
      {"num_hidden_layers", "2000000000", "expected at most 4096, got 2000000000"},
      {"num_experts_per_tok", "5", "top_k: expected 1 to 4 (num_experts), got 5"},
      {"first_k_dense_replace", "3", "expected an MoE layer, got 3 dense ones"}};
  for (const auto& [key, value, message] : cases) {
    EXPECT_THAT(refusal_of<ArgumentError>(key, value), EndsWith(message));
  }
}

TEST(Config, ABadValueIsNamed) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"hidden_size", R"("256")", R"(hidden_size: expected a whole number from 0 to 2^31 - 1)"},
      {"hidden_size", "-256", "got -256"},
      {"hidden_size", "4294967552", "got 4294967552"},
      {"hidden_size", "null", "hidden_size: expected a whole number, got none"},
      {"num_experts_per_tok", "2.5", "got 2.5"},
      {"moe_layer_freq", "0", "moe_layer_freq: expected a whole number from 1 up, got 0"},
      {"norm_topk_prob", R"("false")", R"(norm_topk_prob: expected true or false, got "false")"},
      {"routed_scaling_factor", "Infinity", R"(expected a finite number, got "Infinity")"},
      {"routed_scaling_factor", "1e60", "expected a finite number, got 1e+60"},
      {"routed_scaling_factor", "1,5", "expected JSON in UTF-8, got: parse error at line"},
      {"extra", std::string(100000, '['), "expected JSON nested at most 64 deep"}};
  for (const auto& [key, value, message] : cases) {
    EXPECT_THAT(refusal_of<FileError>(key, value), HasSubstr(message));
  }
}

TEST(Config, SizesThatDisagreeWithTheTensorsAreNamed) {
  EXPECT_THAT(refusal_of<FileError>("moe_intermediate_size", "64"),
              EndsWith("model.safetensors: model.layers.1.mlp.experts.0.gate_proj.weight: expected "
                       "shape [64, 256] from config.json, got [128, 256]"));
  EXPECT_THAT(refusal_of<FileError>("n_routed_experts", "8"),
              EndsWith("gate.weight: expected shape [8, 256] from config.json, got [4, 256]"));
  EXPECT_THAT(refusal_of<FileError>("n_shared_experts", "0"),
              HasSubstr("shared_experts.down_proj.weight is in the MoE block, but"));
}

// Transformers writes mlp_layer_types and the like in place of these, so its folders lack them.
TEST(Config, PublishedKeysSayWhichLayersAreMoe) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"deepseek_v32", R"("first_k_dense_replace": 2)", "(2 to 5)"},
      {"ernie4_5_moe", R"("moe_layer_end_index": -1)", "(1 to 5)"},
      {"ernie4_5_moe", R"("moe_layer_end_index": 4, "moe_layer_interval": 2)", "(1, 3)"},
      {"glm4_moe_lite", R"("first_k_dense_replace": 1)", "(1 to 5)"},
      {"llama4", R"("interleave_moe_layer_step": 2)", "(1, 3, 5)"},
      {"minimax_m3", R"("moe_layer_freq": [0, 0, 1, 1, 0, 1])", "(2 to 3, 5)"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME*E-E")", "(1, 3, 5)"},
      {"step3p5", R"("moe_layers_enum": "2,3, 5")", "(2 to 3, 5)"},
      {"step3p5", R"("moe_layers_enum": [1, 4])", "(1, 4)"}};
  for (const auto& [family, keys, layers] : cases) {
    const Config config(
        "config.json",
        fmt::format(R"({{"model_type": "{}", "num_hidden_layers": 6, {}}})", family, keys));
    EXPECT_THAT(refusal([&] { describe(config, 0); }), HasSubstr(layers + ", got 0")) << family;
  }
}

TEST(Config, AWrongLayerIsToldWhichAreMoe) {
  const SmallModel deepseek("deepseek_v3");
  deepseek.save();
  EXPECT_THAT(refusal([&] { deepseek.load(0); }), EndsWith("(1 to 2), got 0, which is dense"));
  EXPECT_THAT(refusal([&] { deepseek.load(3); }), EndsWith("got 3, which does not exist"));
  EXPECT_THAT(refusal([&] { deepseek.load(-1); }), EndsWith("got -1, which does not exist"));

  SmallModel qwen("qwen3_moe");
  qwen.config["num_hidden_layers"] = "8";
  qwen.config.insert({{"decoder_sparse_step", "2"}, {"mlp_only_layers", "[5]"}});
  EXPECT_THAT(refusal([&] { qwen.save().load(5); }), EndsWith("(1, 3, 7), got 5, which is dense"));
  EXPECT_EQ(inspect_layer(qwen.folder, {}).layer, 1);
}

}  // namespace
}  // namespace moefuse::checkpoint
