#include "checkpoint/families.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string>

namespace moefuse::checkpoint {
namespace {

using enum ExpertNames::Storage;

constexpr ExpertNames kProjections = {.gate = "experts.{}.gate_proj.weight",
                                      .up = "experts.{}.up_proj.weight",
                                      .down = "experts.{}.down_proj.weight"};
constexpr ExpertNames kNumbered = {
    .gate = "experts.{}.w1.weight", .up = "experts.{}.w3.weight", .down = "experts.{}.w2.weight"};
constexpr ExpertNames kLinears = {
    .storage = kStacked, .gate = "input_linear.weight", .down = "output_linear.weight"};
constexpr ExpertNames kInMemory = {
    .storage = kStacked, .gate = "experts.gate_up_proj", .down = "experts.down_proj"};
constexpr ExpertNames kSharedExperts = {.gate = "shared_experts.gate_proj.weight",
                                        .up = "shared_experts.up_proj.weight",
                                        .down = "shared_experts.down_proj.weight"};
constexpr std::string_view kCorrectionBias = "gate.e_score_correction_bias";

template <typename Test>
std::vector<int> layers_where(int count, const Test& is_moe) {
  std::vector<int> layers;
  for (int layer = 0; layer < count; ++layer) {
    if (is_moe(layer)) layers.push_back(layer);
  }
  return layers;
}

int layer_step(const Config& config, std::string_view key) {
  return config.has(key) ? config.size({key}) : 1;
}

std::vector<int> every_layer(const Config& /*config*/, int count) {
  return layers_where(count, [](int) { return true; });
}

std::vector<int> at_sparse_steps(const Config& config, int count) {
  const int step = layer_step(config, "decoder_sparse_step");
  auto dense = config.option<std::vector<int>>("mlp_only_layers", {});
  std::ranges::sort(dense);
  return layers_where(count, [&](int layer) {
    return (layer + 1) % step == 0 && !std::ranges::binary_search(dense, layer);
  });
}

template <int kDefaultDense>
std::vector<int> after_dense_layers(const Config& config, int count) {
  const int first = config.option("first_k_dense_replace", kDefaultDense);
  const int step = layer_step(config, "moe_layer_freq");
  return layers_where(count, [&](int layer) { return layer >= first && layer % step == 0; });
}

const std::vector<Family>& families() {
  static const std::vector<Family> table = {
      {.model_type = "deepseek_v3",
       .routing = {.score = Score::kSigmoid,
                   .normalize = true,
                   .norm_eps = 1e-20F,
                   .scale = 2.5F,
                   .num_groups = 8,
                   .top_groups = 4},
       .keys = {.num_experts = {"n_routed_experts", "num_local_experts"},
                .shared_count = "n_shared_experts",
                .normalize = "norm_topk_prob",
                .scale = "routed_scaling_factor",
                .num_groups = "n_group",
                .top_groups = "topk_group"},
       .fixed = {{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}},
       .moe_layers = after_dense_layers<3>,
       .layouts =
           {{.selection_bias = kCorrectionBias, .experts = kProjections, .shared = kSharedExperts},
            {.selection_bias = kCorrectionBias, .experts = kInMemory, .shared = kSharedExperts}}},

      // Its softmax over the chosen logits equals a softmax over all of them, normalised.
      {.model_type = "granitemoe",
       .routing = {.normalize = true},
       .keys = {.expert_width = "intermediate_size"},
       .moe_layers = every_layer,
       .layouts = {{.block = "block_sparse_moe",
                    .router = "router.layer.weight",
                    .experts = kLinears},
                   {.block = "block_sparse_moe", .router = "router.weight", .experts = kInMemory}}},

      {.model_type = "mixtral",
       .routing = {.normalize = true},
       .keys = {.expert_width = "intermediate_size"},
       .moe_layers = every_layer,
       .layouts = {{.block = "block_sparse_moe", .experts = kNumbered}, {.experts = kInMemory}}},

      {.model_type = "qwen3_moe",
       .keys = {.normalize = "norm_topk_prob"},
       .moe_layers = at_sparse_steps,
       .layouts = {{.experts = kProjections}, {.experts = kInMemory}}},
  };
  return table;
}

}  // namespace

const Family& find_family(const Config& config) {
  const auto model_type = config.option<std::string>("model_type", {});
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (model_type == known.emplace_back(family.model_type)) return family;
  }
  config.refuse("model_type", fmt::format("one of {}", fmt::join(known, ", ")));
}

}  // namespace moefuse::checkpoint
