"""Layers that read more than x: DeepSeek-V4's first ones, and Gemma-4's."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from command import output_of

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCABULARY, TOKENS = 64, 32, 4, 2, 10, 3
SIZES = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_hidden_layers": 1}


def normal(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) / 8).astype(np.float16)


def with_a_table():
    config = {"model_type": "deepseek_v4", "n_routed_experts": EXPERTS}
    config |= {"num_experts_per_tok": TOP_K, "vocab_size": VOCABULARY}
    tensors = {
        "mlp.gate.weight": normal(EXPERTS, HIDDEN),
        "mlp.gate.tid2eid": np.arange(VOCABULARY * TOP_K).reshape(-1, TOP_K) % EXPERTS,
        "mlp.experts.gate_up_proj": normal(EXPERTS, 2 * WIDTH, HIDDEN),
        "mlp.experts.down_proj": normal(EXPERTS, HIDDEN, WIDTH),
        "mlp.shared_experts.gate_proj.weight": normal(WIDTH, HIDDEN),
        "mlp.shared_experts.up_proj.weight": normal(WIDTH, HIDDEN),
        "mlp.shared_experts.down_proj.weight": normal(HIDDEN, WIDTH),
    }
    return config, tensors, lambda seed: {"token_ids": np.arange(TOKENS) + seed}


def with_a_router_input():
    config = {"model_type": "gemma4_text", "enable_moe_block": True}
    config |= {"num_experts": EXPERTS, "top_k_experts": TOP_K}
    tensors = {
        "router.proj.weight": normal(EXPERTS, HIDDEN),
        "router.scale": np.full(HIDDEN, 8, np.float16),
        "router.per_expert_scale": np.ones(EXPERTS, np.float16),
        "experts.gate_up_proj": normal(EXPERTS, 2 * WIDTH, HIDDEN),
        "experts.down_proj": normal(EXPERTS, HIDDEN, WIDTH),
    }
    return config, tensors, lambda seed: {"router_input": 8 * normal(TOKENS, HIDDEN, seed=seed)}


@pytest.mark.parametrize("model", [with_a_table, with_a_router_input])
def test_every_command_gives_them_their_extras(tmp_path, command_device, model):
    config, tensors, extras = model()
    (tmp_path / "config.json").write_text(json.dumps(SIZES | config))
    stored = {f"model.layers.0.{name}": tensor for name, tensor in tensors.items()}
    save_file(stored, tmp_path / "model.safetensors")
    layer = tmp_path, "--device", command_device

    assert output_of("check", *layer, "--tokens", TOKENS).endswith("\npassed\n")
    (result,) = json.loads(output_of("bench", *layer, "--tokens", 1, "--json"))["results"]
    assert result["experts_touched"] == TOP_K
    assert "one cold call" in output_of("run", *layer)

    def output(seed, device):
        file = tmp_path / "states"
        save_file({"hidden_states": 8 * normal(TOKENS, HIDDEN), **extras(seed)}, file)
        output_of("run", tmp_path, "--device", device, "--input", file, "--output", file)
        return load_file(file)["hidden_states"].astype(np.float64)

    expected = output(1, "cpu")
    same, other = (np.linalg.norm(output(seed, command_device) - expected) for seed in (1, 2))
    assert same < 0.01 * np.linalg.norm(expected) < other
