"""Checkpoints that Transformers saves give the output of its own MoE block."""

import pytest
import torch
import transformers

import moefuse
from float64 import worst_error

HIDDEN, WIDTH = 192, 64
COMMON = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 32,
}
QWEN3 = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": WIDTH}
MIXTRAL = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": WIDTH}
DEEPSEEK_V3 = {
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": WIDTH,
    "first_k_dense_replace": 1,
    "intermediate_size": 64,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
}
# The model type, its options, and the name of its block.
MODELS = {
    "qwen3": ("qwen3_moe", QWEN3 | {"norm_topk_prob": True}, "mlp"),
    "qwen3-unnormalised": ("qwen3_moe", QWEN3 | {"norm_topk_prob": False}, "mlp"),
    "mixtral": ("mixtral", MIXTRAL, "mlp"),
    "granite": ("granitemoe", MIXTRAL, "block_sparse_moe"),
    # Gate and up together are square, so that a transposed load fits.
    "granite-square": (
        "granitemoe",
        MIXTRAL | {"intermediate_size": HIDDEN // 2},
        "block_sparse_moe",
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK_V3, "mlp"),
    "deepseek-v3-unnormalised": ("deepseek_v3", DEEPSEEK_V3 | {"norm_topk_prob": False}, "mlp"),
}


def save(name, folder, dtype=torch.float32, **save_options):
    """Saves a model, and returns its blocks in float32 with the values that were saved."""
    model_type, options, block = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **COMMON, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    # The usual initial weights are so small that routing is uniform and the activation linear.
    for key, tensor in model.state_dict().items():
        tensor.normal_(std=0.2 if "correction_bias" in key else 1.5 * tensor.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder, **save_options)
    return [getattr(layer, block) for layer in model.float().eval().model.layers]


def assert_matches(layer, block, dtype=torch.float32):
    x = torch.randn(2, 24, HIDDEN).to(dtype)
    with torch.no_grad():
        expected = block(x.float()).double()
    assert worst_error(layer(x), expected) < 1e-2


@pytest.mark.parametrize("sharded", [False, True], ids=["single", "sharded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_block_output(tmp_path, name, dtype, sharded):
    blocks = save(name, tmp_path, dtype, max_shard_size="100KB" if sharded else "1GB")
    assert (tmp_path / "model.safetensors.index.json").exists() == sharded
    for index in (1, 2):
        assert_matches(moefuse.Layer.from_pretrained(tmp_path, layer=index), blocks[index], dtype)


@pytest.mark.parametrize("name", MODELS)
def test_experts_saved_as_they_are_held_in_memory(tmp_path, name):
    blocks = save(name, tmp_path, save_original_format=False)
    assert_matches(moefuse.Layer.from_pretrained(tmp_path, layer=2), blocks[2])


def test_the_first_moe_layer_is_the_default(tmp_path):
    folder = tmp_path / "modèle à moi"
    blocks = save("deepseek-v3", folder)
    layer = moefuse.Layer.from_pretrained(str(folder), device=torch.device("cpu"))
    assert_matches(layer, blocks[1])


@pytest.mark.parametrize("index", [0, 3, -1])
def test_a_layer_without_experts_is_refused(tmp_path, index):
    save("deepseek-v3", tmp_path)
    with pytest.raises(ValueError, match=f"layer: .*{index}"):
        moefuse.Layer.from_pretrained(tmp_path, layer=index)
