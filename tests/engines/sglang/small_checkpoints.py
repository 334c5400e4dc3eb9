"""Folders of small random models. Transformers names the dense weights."""

import json

import torch
import transformers
from safetensors.torch import save_file

import checkpoints

E, K, H, WIDTH, VOCABULARY = 8, 2, 256, 256, 512
_COMMON = {"hidden_size": H, "vocab_size": VOCABULARY, "max_position_embeddings": 2048}
_COMMON |= {"num_attention_heads": 4, "num_experts_per_tok": K, "intermediate_size": WIDTH}
_COMMON |= {"initializer_range": H**-0.5, "dtype": "bfloat16", "eos_token_id": 1}
_GROUPED_HEADS = {"num_key_value_heads": 2, "head_dim": 64}
_QWEN = {"num_experts": E, "moe_intermediate_size": WIDTH, "norm_topk_prob": True, **_GROUPED_HEADS}
_DEEPSEEK = {"n_routed_experts": E, "moe_intermediate_size": WIDTH, "first_k_dense_replace": 0}
_DEEPSEEK |= {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "moe_layer_freq": 1}
_DEEPSEEK |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "hidden_act": "silu"}
_DEEPSEEK |= {"num_key_value_heads": 4, "q_lora_rank": 256}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_YARN |= {"rope_theta": 10000.0, "beta_fast": 32.0, "beta_slow": 1.0}
_DEEPSEEK["rope_parameters"] = {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}
_GPT_OSS = {"num_local_experts": E, "swiglu_limit": 7.0, "rope_parameters": _YARN, **_GROUPED_HEADS}
# The architecture, its settings, and the kind of its experts.
MODELS = {
    "qwen3_bf16": ("Qwen3MoeForCausalLM", _QWEN, "bf16"),
    "qwen3_int4": ("Qwen3MoeForCausalLM", _QWEN, "int4"),
    "deepseek_fp8": ("DeepseekV3ForCausalLM", _DEEPSEEK, "fp8"),
    "gpt_oss": ("GptOssForCausalLM", _GPT_OSS, "gpt_oss"),
}


def write(folder, name, layers=2, seed=0, width=WIDTH):
    """Returns each layer's routed experts. `seed` changes those alone."""
    architecture, settings, kind = MODELS[name]
    model_class = getattr(transformers, architecture)
    options = {**_COMMON, **settings, "intermediate_size": width, "num_hidden_layers": layers}
    config = model_class.config_class(architectures=[architecture], **options)
    torch.manual_seed(0)
    weights = model_class(config).bfloat16().state_dict()
    tensors = {key: value for key, value in weights.items() if "experts." not in key}
    dense = [key.removesuffix(".weight") for key in tensors if key.endswith(".weight")]

    experts = [checkpoints.make(kind, E, H, width, seed * layers + at) for at in range(layers)]
    for at, checkpoint in enumerate(experts):
        block = f"model.layers.{at}.mlp"
        tensors |= {f"{block}.experts.{key}": value for key, value in checkpoint.tensors.items()}
        if architecture == "DeepseekV3ForCausalLM":
            tensors[f"{block}.gate.e_score_correction_bias"] = 0.1 * torch.randn(E)
            shared = shared_expert(at).tensors
            tensors |= {f"{block}.shared_experts.{key[2:]}": shared[key] for key in shared}

    written = config.to_dict()
    if quantisation := checkpoints.CONFIGS[kind]:
        key = {"fp8": "ignored_layers", "int4": "ignore"}.get(kind, "modules_to_not_convert")
        written["quantization_config"] = {**quantisation, key: dense}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(written))
    save_file(tensors, folder / "model.safetensors")
    return experts


def shared_expert(layer):
    return checkpoints.make("fp8", 1, H, WIDTH, seed=100 + layer)
