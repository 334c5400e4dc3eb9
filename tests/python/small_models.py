"""A small model of each family, as Transformers builds it."""

import torch
import transformers

HIDDEN, WIDTH, VOCABULARY = 128, 64, 48
COMMON = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXTRAL = {"num_local_experts": 6, "num_experts_per_tok": 2}
QWEN = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": WIDTH}
QWEN_SHARED = QWEN | {"shared_expert_intermediate_size": 96}
FULL_ATTENTION = {"layer_types": ["full_attention"] * 2, "head_dim": 32}
DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse"]}
LATENT_ATTENTION = {"q_lora_rank": 16, "kv_lora_rank": 16}
INDEXER = LATENT_ATTENTION | {"index_n_heads": 2}
ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": WIDTH}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
DEEPSEEK = GROUPED | {"n_shared_experts": 2, "first_k_dense_replace": 1}
DEEPSEEK_V4 = ROUTED | {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "index_n_heads": 2}
LINEAR_ATTENTION = LATENT_ATTENTION | {"linear_num_heads": 2, "linear_head_dim": 16}
NEMOTRON = GROUPED | {
    "layers_block_type": ["full_attention", "moe"],
    "moe_shared_expert_intermediate_size": 96,
}
LFM2 = QWEN | FULL_ATTENTION | {"num_dense_layers": 1, "routed_scaling_factor": 1.3}
STEP = ROUTED | {
    "share_expert_dim": 96,
    "moe_router_scaling_factor": 3.0,
    "swiglu_limits": [0, 2.0],
    "swiglu_limits_shared": [0, 4.0],
    "sliding_window": 16,
}
MINIMAX_M3 = MIXTRAL | {"shared_intermediate_size": 64, "dense_intermediate_size": 32}
SECTIONS = {"rope_type": "default", "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
GEMMA = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}

# By model type, and after a colon what tells two of a type apart. Layer 1 is MoE in all.
MODELS = {
    "mixtral": MIXTRAL,
    "qwen2_moe": QWEN_SHARED,
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen3_moe:unnormalised": QWEN | {"norm_topk_prob": False, "decoder_sparse_step": 2},
    "qwen3_next": QWEN_SHARED | FULL_ATTENTION,
    "qwen3_5_moe_text": QWEN_SHARED | FULL_ATTENTION,
    "qwen3_vl_moe": QWEN | {"head_dim": 32},
    "qwen4_exp_text": QWEN_SHARED | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2},
    # Gate and up together are square, so that a transposed load fits.
    "granitemoe": MIXTRAL | {"intermediate_size": HIDDEN // 2},
    "granitemoeshared": MIXTRAL | {"shared_intermediate_size": 64},
    "granitemoehybrid": MIXTRAL | FULL_ATTENTION | {"shared_intermediate_size": 64},
    "deepseek_v2": DEEPSEEK | LATENT_ATTENTION | {"topk_method": "group_limited_greedy"},
    "deepseek_v2:greedy": DEEPSEEK | LATENT_ATTENTION,
    "deepseek_v3": DEEPSEEK | LATENT_ATTENTION,
    "deepseek_v3:unnormalised": DEEPSEEK | LATENT_ATTENTION | {"norm_topk_prob": False},
    "deepseek_v32": DEEPSEEK | INDEXER,
    "deepseek_v4": DEEPSEEK_V4 | {"num_hash_layers": 1, "swiglu_limit": 5.0},
    "deepseek_v4:table": DEEPSEEK_V4,
    "glm4_moe": DEEPSEEK,
    "glm4_moe_lite": GROUPED | LATENT_ATTENTION,
    "glm4v_moe": DEEPSEEK | {"head_dim": 32, "rope_parameters": SECTIONS},
    "glm_moe_dsa": DEEPSEEK | INDEXER,
    "glm5_next": GROUPED | DENSE_FIRST | LINEAR_ATTENTION | {"swiglu_limit": 6.0},
    "kimi_k25": DEEPSEEK | LATENT_ATTENTION | {"model_type": "kimi_k2"},
    "kimi_linear": LINEAR_ATTENTION
    | {"num_experts": 12, "num_experts_per_token": 3, "moe_intermediate_size": WIDTH},
    "minimax_m2": MIXTRAL,
    "minimax_m3_vl": MINIMAX_M3 | {"moe_layer_freq": [0, 1]},
    "gpt_oss": MIXTRAL | {"intermediate_size": HIDDEN},
    "llama4_text": MIXTRAL | {"intermediate_size_mlp": 32, "interleave_moe_layer_step": 2},
    "nemotron_h": NEMOTRON,
    "nemotron_h:latent": NEMOTRON | {"moe_latent_size": 96},
    "gemma4_text": GEMMA | {"moe_intermediate_size": WIDTH, "hidden_size_per_layer_input": 0},
    "ernie4_5_moe": {"moe_num_experts": 12, "moe_k": 3, "moe_intermediate_size": WIDTH},
    "hunyuan_v1_moe": {"num_experts": 6, "moe_topk": [1, 3], "head_dim": 32},
    "hy_v3": QWEN | {"head_dim": 32, "router_scaling_factor": 1.7},
    "mimo_v2_flash": GROUPED | {"num_key_value_heads": 1},
    "mistral4": DEEPSEEK | LATENT_ATTENTION,
    "longcat_flash": LATENT_ATTENTION
    | {"num_layers": 2, "n_routed_experts": 6, "zero_expert_num": 3, "moe_topk": 3}
    | {"num_hidden_layers": 4, "expert_ffn_hidden_size": WIDTH},
    "step3p7": STEP | {"moe_layers_enum": "1"},
    "lfm2_moe": LFM2,
    "lfm2_moe:unbiased": LFM2 | {"use_expert_bias": False},
}
SIZES = {"hidden_size": 32, "intermediate_size": 32}
TOWER = SIZES | {"num_hidden_layers": 1, "num_attention_heads": 2}
DEPTH = SIZES | {"depth": 1, "num_heads": 2, "out_hidden_size": HIDDEN}
# Transformers has these only with a vision model around them.
VISION = {
    "glm4v_moe": DEPTH,
    "glm5_next": DEPTH | {"projection_intermediate_size": 32},
    "qwen3_vl_moe": DEPTH | {"deepstack_visual_indexes": []},
    "kimi_k25": TOWER,
    "minimax_m3_vl": TOWER,
    "step3p7": TOWER | {"image_size": 56},
}


def build(name, dtype=torch.float32, **options):
    model_type = name.partition(":")[0]
    options = COMMON | MODELS.get(name, {}) | options
    auto = transformers.AutoModelForCausalLM
    if model_type in VISION:
        options = {"text_config": options, "vision_config": dict(VISION[model_type])}
        auto = transformers.AutoModelForImageTextToText
    elif model_type == "mistral4":
        # Transformers 5.17 leaves it out of the usual class.
        auto = transformers.AutoModelForPreTraining
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = auto.from_config(config, experts_implementation="eager")
    for block in blocks_of(model).values():
        randomise(block)
    for key, module in model.named_modules():
        if key.endswith(".shared_mlp"):
            randomise(module)
    return model.to(dtype).eval()


def randomise(module):
    """The usual initial weights make routing uniform, the activation linear and the biases zero."""
    for key, tensor in module.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 16).topk(tensor.shape[1]).indices)
        elif key.endswith(("correction_bias", "expert_bias")):
            tensor.normal_(std=0.1)
        elif key.endswith("bias"):
            tensor.normal_(std=0.7)
        elif key.endswith("scale"):
            tensor.uniform_(0.5 * HIDDEN**0.5, 1.5 * HIDDEN**0.5)
        elif tensor.dim() > 1 and "attn" not in key:
            # Gate and up get a deviation of 6, and so pass the clamps.
            gain = 6 if any(part in key for part in ("gate_proj", "up_proj", "input_linear")) else 1
            tensor.normal_(std=gain * HIDDEN**-0.5)


def blocks_of(model):
    return {name: module for name, module in model.named_modules() if hasattr(module, "experts")}


def last_block(model):
    """Layer 1's block, and the module that holds it."""
    name, block = list(blocks_of(model).items())[-1]
    return block, model.get_submodule(name.rpartition(".")[0])


def probe_inputs(dtype=torch.float32):
    """Hidden states and token ids."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(2, 24, HIDDEN, generator=generator).to(dtype)
    return x, torch.randint(VOCABULARY, (2, 24), generator=generator)


@torch.no_grad()
def block_output(block, x, token_ids):
    """Of a block, patched or not, as [B, S, H]."""
    if hasattr(block, "self_attn"):
        # Gemma's decoder layer holds its router and its experts.
        rows = x.flatten(0, 1)
        _, weights, ids = block.router(rows.to(block.router.scale.dtype))
        return block.experts(rows, ids, weights).view(x.shape)
    result = block(x, input_ids=token_ids) if hasattr(block, "is_hash") else block(x)
    return (result[0] if isinstance(result, tuple) else result).view(x.shape)
