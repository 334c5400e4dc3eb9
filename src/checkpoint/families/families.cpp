#include "checkpoint/families/families.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string>

#include "checkpoint/families/description.h"

namespace moefuse::checkpoint {
namespace {

using enum ExpertNames::Storage;

constexpr ExpertNames kProjections = {.gate = "experts.{}.gate_proj.weight",
                                      .up = "experts.{}.up_proj.weight",
                                      .down = "experts.{}.down_proj.weight"};
constexpr ExpertNames kWithoutGate = {.gate = kProjections.up, .down = kProjections.down};
constexpr ExpertNames kNumbered = {
    .gate = "experts.{}.w1.weight", .up = "experts.{}.w3.weight", .down = "experts.{}.w2.weight"};
constexpr ExpertNames kInMemory = {
    .storage = kStacked, .gate = "experts.gate_up_proj", .down = "experts.down_proj"};
constexpr ExpertNames kSharedExperts = {.gate = "shared_experts.gate_proj.weight",
                                        .up = "shared_experts.up_proj.weight",
                                        .down = "shared_experts.down_proj.weight"};
constexpr ExpertNames kSharedExpert = {.gate = "shared_expert.gate_proj.weight",
                                       .up = "shared_expert.up_proj.weight",
                                       .down = "shared_expert.down_proj.weight"};
constexpr ExpertNames kSharedMlp = {.gate = "shared_mlp.gate_proj.weight",
                                    .up = "shared_mlp.up_proj.weight",
                                    .down = "shared_mlp.down_proj.weight"};
constexpr ExpertNames kTransposed = {.storage = kStacked,
                                     .gate = "experts.gate_up_proj",
                                     .down = "experts.down_proj",
                                     .transposed = true};
constexpr std::string_view kCorrectionBias = "gate.e_score_correction_bias";

// For the many families whose checkpoints differ from memory only in keeping the experts apart.
std::vector<Layout> apart_or_stacked(Layout layout, const ExpertNames& apart = kProjections) {
  std::vector<Layout> layouts(2, layout);
  layouts[0].experts = apart;
  layouts[1].experts = kInMemory;
  return layouts;
}

Family like_qwen(const Synonyms& model_types, bool normalize, const Synonyms& normalize_key) {
  return {.model_types = model_types,
          .routing = {.normalize = normalize},
          .keys = {.shared_width = {"shared_expert_intermediate_size"}, .normalize = normalize_key},
          .is_moe = at_sparse_steps,
          .layouts = apart_or_stacked(
              {.shared = kSharedExpert, .shared_gate = "shared_expert_gate.weight"})};
}

constexpr Routing biased_sigmoid(float scale, int num_groups = 1, int top_groups = 1) {
  return {.score = Score::kSigmoid,
          .normalize = true,
          .norm_eps = 1e-20F,
          .scale = scale,
          .num_groups = num_groups,
          .top_groups = top_groups};
}

Family like_deepseek_v3(const Synonyms& model_types, const Routing& routing, LayerRule is_moe,
                        std::optional<float> clamp = std::nullopt) {
  return {
      .model_types = model_types,
      .routing = routing,
      .activation = {.clamp = clamp},
      .shared_count = 1,
      .keys = {.draft_layers = {"num_nextn_predict_layers", "num_mtp_layers"},
               .shared_count = {"n_shared_experts"},
               .normalize = {"norm_topk_prob"},
               .scale = "routed_scaling_factor",
               .num_groups = {"n_group"},
               .top_groups = "topk_group",
               .clamp = clamp ? "swiglu_limit" : ""},
      .fixed = {{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}},
      .is_moe = is_moe,
      .layouts = apart_or_stacked({.selection_bias = kCorrectionBias, .shared = kSharedExperts})};
}

Family without_shared_expert(Family family) {
  family.shared_count = 0;
  return family;
}

Family like_deepseek_v4(const Synonyms& model_types, decltype(Family::adjust) adjust,
                        const Synonyms& draft_layers = {}) {
  return {.model_types = model_types,
          .routing = {.score = Score::kSqrtSoftplus,
                      .normalize = true,
                      .norm_eps = 1e-20F,
                      .scale = 1.5F},
          .activation = {.clamp = 10.0F},
          .shared_count = 1,
          .keys = {.draft_layers = draft_layers,
                   .scale = "routed_scaling_factor",
                   .clamp = "swiglu_limit"},
          .fixed = {{"scoring_func", "sqrtsoftplus"}},
          .adjust = adjust,
          .layouts = {{.block = "ffn",
                       .selection_bias = "gate.bias",
                       .image_bias = "gate.bias_vl",
                       .table = "gate.tid2eid",
                       .experts = kNumbered,
                       .shared = {.gate = "shared_experts.w1.weight",
                                  .up = "shared_experts.w3.weight",
                                  .down = "shared_experts.w2.weight"}},
                      {.selection_bias = kCorrectionBias,
                       .table = "gate.tid2eid",
                       .experts = kInMemory,
                       .shared = kSharedExperts}}};
}

Layout in_gemma_block(std::string_view block) {
  return {.block = block,
          .router = "../router.proj.weight",
          .router_gain = "../router.scale",
          .expert_scale = "../router.per_expert_scale",
          .experts = kInMemory};
}

void choose_groups_by_method(const Config& config, Description& description) {
  const auto method = config.option<std::string>("topk_method", "greedy", "greedy");
  if (method == "greedy") {
    description.routing.num_groups = description.routing.top_groups = 1;
  } else if (method != "group_limited_greedy") {
    config.refuse("topk_method", "greedy or group_limited_greedy");
  }
}

void route_first_layers_by_table(const Config& config, Description& description) {
  if (description.draft) return;
  const bool by_table = config.has("mlp_layer_types")
                            ? config.find<std::string>(
                                  config.key_at("mlp_layer_types", description.layer)) == "hash_moe"
                            : description.layer < config.option("num_hash_layers", 3, 3);
  description.table_rows = by_table ? config.size({"vocab_size"}) : 0;
  description.has_selection_bias = !by_table;
}

void require_no_temperature(const Config& config, Description& description) {
  if (config.option("gate_temp", 1.0F, 1.0F) != 1) config.refuse("gate_temp", "1");
  description.routing.normalize = description.routing.top_k > 1;
}

void add_identity_experts(const Config& config, Description& description) {
  config.require_if_present("zero_expert_type", "identity");
  description.identity_experts = config.option("zero_expert_num", 256);
  if (description.identity_experts > kMaxExperts - description.routing.num_experts) {
    config.refuse("zero_expert_num", fmt::format("at most {} experts in all", kMaxExperts));
  }
  description.routing.num_experts += description.identity_experts;
}

void read_use_expert_bias(const Config& config, Description& description) {
  description.has_selection_bias = config.option("use_expert_bias", true);
}

// Kimi-K3 differs from Kimi-Linear by its config alone.
void read_situ(const Config& config, Description& description) {
  const auto name = config.option<std::string>("hidden_act", "silu", "silu");
  if (name == "silu" || name == "swish") return;
  if (name != "situ") config.refuse("hidden_act", "silu, swish or situ");
  description.activation = description.shared_activation = {
      .kind = ActivationKind::kSitu,
      .gate_cap = config.option("activation_situ_beta", 1.0F, 1.0F),
      .up_cap = config.find<float>("activation_situ_linear_beta")};
  if (description.routing.top_k == 1) description.routing.normalize = false;
}

// A softmax over the chosen logits (Granite, gpt-oss) is a softmax over all of them, normalised.
std::vector<Family> make_table() {
  constexpr ExpertNames kGraniteShared = {.gate = "../shared_mlp.input_linear.weight",
                                          .down = "../shared_mlp.output_linear.weight"};
  constexpr ExpertNames kNemotronShared = {.gate = "shared_experts.up_proj.weight",
                                           .down = "shared_experts.down_proj.weight"};
  constexpr LatentNames kNemotronLatent = {
      .down = "fc1_latent_proj", .up = "fc2_latent_proj", .shared = "shared_experts"};
  constexpr LatentNames kKimiLatent = {.down = "routed_expert_down_proj",
                                       .norm = "routed_expert_norm",
                                       .up = "routed_expert_up_proj",
                                       .shared = "shared_experts"};
  const Activation oai = Activation::named("swigluoai");
  return {
      {.model_types = {"deepseek_v2"},
       .routing = {.group_top = 1},
       .shared_count = 2,
       .keys = {.shared_count = {"n_shared_experts"},
                .scale = "routed_scaling_factor",
                .num_groups = {"n_group"},
                .top_groups = "topk_group"},
       .fixed = {{"scoring_func", "softmax"}},
       .unimplemented = {{"norm_topk_prob", "this family's implementations disagree on it"}},
       .is_moe = after_dense<0>,
       .adjust = choose_groups_by_method,
       .layouts = apart_or_stacked({.shared = kSharedExperts})},

      like_deepseek_v3({"deepseek_v3", "kimi_k2"}, biased_sigmoid(2.5F, 8, 4), after_dense<3>),
      like_deepseek_v3({"deepseek_v32"}, biased_sigmoid(2.5F, 8, 4), as_listed_or<after_dense<3>>),
      like_deepseek_v4({"deepseek_v4"}, route_first_layers_by_table, {"num_nextn_predict_layers"}),
      like_deepseek_v4({"deepseek_v41", "deepseek_v41_text"}, require_no_temperature),

      {.model_types = {"ernie4_5_moe"},
       .routing = {.normalize = true, .norm_min = 1e-12F},
       .shared_count = 2,
       .keys = {.top_k = {"num_experts_per_tok", "moe_k"},
                .shared_count = {"moe_num_shared_experts"},
                .norm_min = "moe_norm_min"},
       .fixed = {{"moe_gate_act", "softmax"}},
       .is_moe = in_ernie_range,
       .layouts = {{.selection_bias = "moe_statics.e_score_correction_bias",
                    .experts = kProjections,
                    .shared = kSharedExperts},
                   {.selection_bias = "gate.moe_statics.e_score_correction_bias",
                    .experts = kInMemory,
                    .shared = kSharedExperts}}},

      // The MLP beside the experts has a norm of its own, so it is no shared expert.
      {.model_types = {"gemma4", "gemma4_text"},
       .routing = {.normalize = true},
       .activation = Activation::named("geglu_tanh"),
       .keys = {.top_k = {"top_k_experts"}, .activation = "hidden_activation"},
       .is_moe = where_gemma_enables,
       .layouts = {in_gemma_block("moe"), in_gemma_block("")}},

      like_deepseek_v3({"glm4_moe", "glm4v_moe", "glm4v_moe_text"}, biased_sigmoid(1.0F),
                       after_dense<1>),
      like_deepseek_v3({"glm4_moe_lite"}, biased_sigmoid(1.8F), as_listed_or<after_dense<1>>),
      like_deepseek_v3({"glm5_next", "glm5_next_text"}, biased_sigmoid(2.5F),
                       as_listed_or<after_dense<3>>, 10.0F),
      like_deepseek_v3({"glm_moe_dsa"}, biased_sigmoid(2.5F), as_listed_or<after_dense<3>>),

      // Its config says silu, which its code never reads.
      {.model_types = {"gpt_oss"},
       .routing = {.normalize = true},
       .activation = oai,
       .keys = {.top_k = {"num_experts_per_tok", "experts_per_token"},
                .expert_width = {"intermediate_size"},
                .activation = {},
                .clamp = "swiglu_limit"},
       .layouts = {{.router = "router.weight",
                    .logit_bias = "router.bias",
                    .experts = {.storage = kStacked,
                                .gate = "experts.gate_up_proj",
                                .down = "experts.down_proj",
                                .has_biases = true,
                                .transposed = true,
                                .interleaved = true}}}},

      {.model_types = {"granitemoe", "granitemoehybrid", "granitemoeshared"},
       .routing = {.normalize = true},
       .keys = {.expert_width = {"intermediate_size"},
                .shared_width = {"shared_intermediate_size"}},
       .layouts = {{.block = "block_sparse_moe",
                    .router = "router.layer.weight",
                    .experts = {.storage = kStacked,
                                .gate = "input_linear.weight",
                                .down = "output_linear.weight"},
                    .shared = kGraniteShared},
                   {.block = "block_sparse_moe",
                    .router = "router.weight",
                    .experts = kInMemory,
                    .shared = kGraniteShared}}},

      {.model_types = {"hunyuan_v1_moe"},
       .routing = {.normalize = true},
       .shared_count = 1,
       .keys = {.top_k = {"num_experts_per_tok", "moe_topk"},
                .expert_width = {"intermediate_size"}},
       .layouts = apart_or_stacked({.router = "gate.wg.weight", .shared = kSharedMlp})},

      {.model_types = {"hy_v3"},
       .routing = biased_sigmoid(2.826F),
       .shared_count = 1,
       .keys = {.draft_layers = {"num_nextn_predict_layers"},
                .shared_count = {"num_shared_experts"},
                .normalize = {"route_norm"},
                .scale = "router_scaling_factor"},
       .is_moe = as_listed_or<after_dense<1>>,
       .layouts = {{.router = "router.gate.weight",
                    .selection_bias = "expert_bias",
                    .experts = kProjections,
                    .shared = kSharedMlp},
                   {.selection_bias = "e_score_correction_bias",
                    .experts = kInMemory,
                    .shared = kSharedExperts}}},

      {.model_types = {"kimi_linear", "kimi_k3"},
       .routing = biased_sigmoid(2.446F),
       .shared_count = 1,
       .keys = {.top_k = {"num_experts_per_token", "num_experts_per_tok"},
                .latent_width = "routed_expert_hidden_size",
                .shared_count = {"num_shared_experts", "n_shared_experts"},
                .normalize = {"moe_renormalize", "norm_topk_prob"},
                .scale = "routed_scaling_factor",
                .num_groups = {"num_expert_group", "n_group"},
                .top_groups = "topk_group",
                .activation = {}},
       .fixed = {{"moe_router_activation_func", "sigmoid"}},
       .is_moe = as_listed_or<after_dense<1>>,
       .adjust = read_situ,
       .layouts = {{.block = "block_sparse_moe",
                    .selection_bias = kCorrectionBias,
                    .experts = kNumbered,
                    .shared = kSharedExperts,
                    .latent = kKimiLatent},
                   {.selection_bias = kCorrectionBias,
                    .experts = kInMemory,
                    .shared = kSharedExperts,
                    .latent = kKimiLatent}}},

      {.model_types = {"lfm2_moe"},
       .routing = {.score = Score::kSigmoid, .normalize = true, .norm_eps = 1e-6F},
       .keys = {.normalize = {"norm_topk_prob"},
                .scale = "routed_scaling_factor",
                .activation = {}},
       .is_moe = after_lfm2_dense_layers,
       .adjust = read_use_expert_bias,
       .layouts =
           apart_or_stacked({.block = "feed_forward", .selection_bias = "expert_bias"}, kNumbered)},

      {.model_types = {"llama4", "llama4_text"},
       .routing = {.score = Score::kSigmoid},
       .shared_count = 1,
       .weight_on_input = true,
       .keys = {.expert_width = {"intermediate_size"}},
       .is_moe = in_llama4_list,
       .layouts = {{.block = "feed_forward",
                    .router = "router.weight",
                    .experts = kTransposed,
                    .shared = kSharedExpert}}},

      {.model_types = {"longcat_flash"},
       .architecture = "LongcatFlashForCausalLM",
       .routing = {.scale = 6.0F},
       .keys = {.num_layers = {"num_layers"},
                .top_k = {"num_experts_per_tok", "moe_topk"},
                .expert_width = {"expert_ffn_hidden_size"},
                .scale = "routed_scaling_factor"},
       .adjust = add_identity_experts,
       .layouts = apart_or_stacked({.router = "router.classifier.weight",
                                    .selection_bias = "router.e_score_correction_bias"})},

      without_shared_expert(
          like_deepseek_v3({"mimo_v2_flash"}, biased_sigmoid(1.0F), as_listed_or<after_dense<1>>)),

      {.model_types = {"minimax_m2"},
       .routing = {.score = Score::kSigmoid, .normalize = true},
       .keys = {.expert_width = {"intermediate_size"}},
       .fixed = {{"scoring_func", "sigmoid"}},
       .layouts = {{.block = "block_sparse_moe",
                    .selection_bias = "e_score_correction_bias",
                    .experts = kNumbered},
                   {.selection_bias = "e_score_correction_bias", .experts = kInMemory}}},

      {.model_types = {"minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text"},
       .routing = {.score = Score::kSigmoid, .normalize = true, .scale = 2.0F},
       .activation = oai,
       .keys = {.expert_width = {"intermediate_size"},
                .shared_width = {"shared_intermediate_size"},
                .scale = "routed_scaling_factor",
                .activation = {},
                .alpha = "swiglu_alpha",
                .clamp = "swiglu_limit"},
       .fixed = {{"scoring_func", "sigmoid"}},
       .is_moe = as_listed_or<after_dense<0>>,
       .layouts = {{.block = "block_sparse_moe",
                    .selection_bias = "e_score_correction_bias",
                    .experts = kNumbered,
                    .shared = kSharedExperts},
                   {.selection_bias = kCorrectionBias,
                    .experts = kInMemory,
                    .shared = {.gate = "shared_experts.gate_up_proj.weight",
                               .down = "shared_experts.down_proj.weight"}}}},

      {.model_types = {"mistral4"},
       .routing = {.normalize = true, .norm_eps = 1e-20F},
       .shared_count = 1,
       .keys = {.shared_count = {"n_shared_experts"},
                .normalize = {"norm_topk_prob"},
                .scale = "routed_scaling_factor",
                .num_groups = {"n_group"},
                .top_groups = "topk_group"},
       .is_moe = after_dense<0>,
       .layouts = {{.experts = kInMemory, .shared = kSharedExperts}}},

      {.model_types = {"mixtral"},
       .routing = {.normalize = true},
       .keys = {.expert_width = {"intermediate_size"}},
       .layouts = {{.block = "block_sparse_moe", .experts = kNumbered}, {.experts = kInMemory}}},

      {.model_types = {"nemotron_h"},
       .routing = biased_sigmoid(1.0F),
       .activation = Activation::named("relu2"),
       .keys = {.num_layers = {"layers_block_type", "num_hidden_layers"},
                .latent_width = "moe_latent_size",
                .shared_width = {"moe_shared_expert_intermediate_size"},
                .normalize = {"norm_topk_prob"},
                .scale = "routed_scaling_factor",
                .num_groups = {"n_group"},
                .top_groups = "topk_group",
                .activation = "mlp_hidden_act"},
       .is_moe = in_nemotron_pattern,
       .layouts = {{.block = "mixer",
                    .selection_bias = kCorrectionBias,
                    .experts = kWithoutGate,
                    .shared = kNemotronShared,
                    .latent = kNemotronLatent},
                   {.block = "mixer",
                    .selection_bias = kCorrectionBias,
                    .experts = {.storage = kStacked,
                                .gate = "experts.up_proj",
                                .down = "experts.down_proj"},
                    .shared = kNemotronShared,
                    .latent = kNemotronLatent}}},

      {.model_types = {"olmoe"},
       .keys = {.expert_width = {"intermediate_size"}, .normalize = {"norm_topk_prob"}},
       .layouts = apart_or_stacked({})},

      like_qwen({"qwen2_moe"}, /*normalize=*/false, {"norm_topk_prob"}),
      like_qwen({"qwen3_5_moe", "qwen3_5_moe_text"}, /*normalize=*/true, {}),
      like_qwen({"qwen3_next"}, /*normalize=*/true, {"norm_topk_prob"}),
      like_qwen({"qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"}, /*normalize=*/true,
                {"norm_topk_prob"}),

      {.model_types = {"qwen3_moe"},
       .keys = {.normalize = {"norm_topk_prob"}},
       .is_moe = at_sparse_steps,
       .layouts = apart_or_stacked({})},

      {.model_types = {"qwen3_vl_moe", "qwen3_vl_moe_text"},
       .routing = {.normalize = true},
       .is_moe = at_sparse_steps,
       .layouts = {{.experts = kTransposed}, {.experts = kInMemory}}},

      {.model_types = {"step3p5", "step3p7"},
       .routing = {.score = Score::kSigmoid, .normalize = true},
       .activation = {.clamp_after = true},
       .keys = {.top_k = {"moe_top_k", "num_experts_per_tok"},
                .shared_width = {"share_expert_dim", "share_expert_dims"},
                .normalize = {"norm_expert_weight"},
                .scale = "moe_router_scaling_factor",
                .clamp = "swiglu_limits",
                .shared_clamp = "swiglu_limits_shared"},
       .fixed = {{"moe_router_activation", "sigmoid"}},
       .is_moe = as_listed_or<in_step_list>,
       .layouts = {{.block = "moe",
                    .selection_bias = "router_bias",
                    .experts = {.storage = kStacked,
                                .gate = "gate_proj.weight",
                                .up = "up_proj.weight",
                                .down = "down_proj.weight"},
                    .shared = {.gate = "../share_expert.gate_proj.weight",
                               .up = "../share_expert.up_proj.weight",
                               .down = "../share_expert.down_proj.weight"}},
                   {.selection_bias = kCorrectionBias,
                    .experts = kInMemory,
                    .shared = kSharedExperts}}},
  };
}

}  // namespace

std::vector<Layout> stored_layouts(const Family& family) {
  std::vector<Layout> layouts = family.layouts;
  for (Layout layout : family.layouts) {
    const bool has_biases = layout.experts.has_biases;
    layout.experts = family.activation.has_gate() ? kProjections : kWithoutGate;
    layout.experts.has_biases = has_biases;
    layouts.push_back(layout);
  }
  return layouts;
}

const Family& find_family(const Config& config) {
  static const std::vector<Family> table = make_table();
  // The wrapper comes first, because some give their text model the type of an older family.
  for (const std::string& model_type :
       {config.outer_model_type(), config.option<std::string>("model_type", {})}) {
    for (const Family& family : table) {
      if (std::ranges::count(family.model_types, model_type) > 0) return family;
    }
  }
  if (!config.has("model_type")) {
    for (const std::string& name : config.option<std::vector<std::string>>("architectures", {})) {
      const auto family = std::ranges::find(table, name, &Family::architecture);
      if (!name.empty() && family != table.end()) return *family;
    }
  }
  Synonyms known;
  for (const Family& family : table) std::ranges::copy(family.model_types, back_inserter(known));
  std::ranges::sort(known);
  config.refuse("model_type", fmt::format("one of {}", fmt::join(known, ", ")));
}

}  // namespace moefuse::checkpoint
