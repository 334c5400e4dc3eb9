"""Small checkpoints of four families, with random weights under their published names."""

import json
from dataclasses import KW_ONLY, dataclass, replace

import torch
from safetensors.torch import save_file

import checkpoints

VOCABULARY, HEAD = 512, 64
FAMILIES = {
    "qwen3": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "norm_topk_prob": True,
    },
    "mixtral": {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"},
    "gpt_oss": {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"},
    "deepseek": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 0,
        "n_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": None,
        "kv_lora_rank": HEAD,
        "qk_nope_head_dim": HEAD // 2,
        "qk_rope_head_dim": HEAD // 2,
        "v_head_dim": HEAD,
    },
}
_EXPERT_COUNTS = {"qwen3": "num_experts", "deepseek": "n_routed_experts"}
_GATES = {"mixtral": "block_sparse_moe.gate", "gpt_oss": "mlp.router"}
_UNQUANTISED_KEYS = {
    "compressed-tensors": "ignore",
    "modelopt": "ignore",
    "awq": "modules_to_not_convert",
}
_MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass
class Block:
    """One layer's MoE weights."""

    experts: checkpoints.Checkpoint
    gate: torch.Tensor
    # gpt-oss adds it to the logits, and DeepSeek to the scores that it ranks.
    bias: torch.Tensor
    shared: checkpoints.Checkpoint


@dataclass
class Model:
    family: str = "qwen3"
    kind: str = "bf16"
    experts: int = 8
    top_k: int = 2
    hidden: int = 128
    width: int = 128
    _: KW_ONLY
    layers: int = 1
    seed: int = 0

    def block(self, layer=0):
        seed = 1000 * self.seed + layer
        generator = torch.Generator().manual_seed(seed)
        gate = 2 * self.hidden**-0.5 * torch.randn(self.experts, self.hidden, generator=generator)
        bias = 0.2 * torch.randn(self.experts, generator=generator)
        sizes = self.hidden, self.width
        return Block(
            checkpoints.make(self.kind, self.experts, *sizes, seed),
            gate.bfloat16(),
            bias.bfloat16().float(),
            checkpoints.make(self.kind, 1, *sizes, seed + 500),
        )

    def save(self, folder, **overrides):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config() | overrides))
        save_file(self.tensors(), folder / "model.safetensors")
        return folder

    def tensors(self):
        """The seed changes only the MoE blocks."""
        generator = torch.Generator().manual_seed(99)

        def random(*shape, size=self.hidden**-0.5):
            return (size * torch.randn(*shape, generator=generator)).bfloat16()

        tensors = {
            "model.embed_tokens.weight": random(VOCABULARY, self.hidden, size=1),
            "model.norm.weight": torch.ones(self.hidden).bfloat16(),
            "lm_head.weight": random(VOCABULARY, self.hidden),
        }
        for layer in range(self.layers):
            parts = self._attention(random) | self._moe(self.block(layer))
            tensors |= {f"model.layers.{layer}.{name}": part for name, part in parts.items()}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def save_exact(self, folder):
        """The same model in FP32, for Transformers."""
        tensors = {name: part for name, part in self.tensors().items() if "experts." not in name}
        for layer in range(self.layers):
            block = self.block(layer)
            block.experts.tensors = _unquantised(block.experts, self.family)
            block.shared.tensors = _unquantised(block.shared, self.family)
            tensors |= {f"model.layers.{layer}.{n}": part for n, part in self._moe(block).items()}
        config = replace(self, kind="bf16").config()
        if self.family == "deepseek":
            del config["head_dim"]
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config))
        exact = {name: tensor.float().contiguous() for name, tensor in tensors.items()}
        save_file(exact, folder / "model.safetensors")
        return folder

    def _attention(self, random):
        norms = {"input_layernorm": self.hidden, "post_attention_layernorm": self.hidden}
        if self.family == "qwen3":
            norms |= {"self_attn.q_norm": HEAD, "self_attn.k_norm": HEAD}
        if self.family == "deepseek":
            norms["self_attn.kv_a_layernorm"] = HEAD
        parts = {f"{name}.weight": torch.ones(size).bfloat16() for name, size in norms.items()}
        for name, shape in self._projections().items():
            parts[f"{name}.weight"] = random(*shape)
            if self.family == "gpt_oss":
                parts[f"{name}.bias"] = random(self.hidden)
        if self.family == "gpt_oss":
            parts["self_attn.sinks"] = random(self.hidden // HEAD)
        return parts

    def _projections(self):
        square = self.hidden, self.hidden
        shapes = {"q_proj": square, "o_proj": square}
        if self.family == "deepseek":
            shapes["kv_a_proj_with_mqa"] = 3 * HEAD // 2, self.hidden
            shapes["kv_b_proj"] = 3 * self.hidden // 2, HEAD
        else:
            shapes |= {"k_proj": square, "v_proj": square}
        return {f"self_attn.{name}": shape for name, shape in shapes.items()}

    def _moe(self, block):
        gate = _GATES.get(self.family, "mlp.gate")
        parts = {f"{gate}.weight": block.gate}
        for name, tensor in block.experts.tensors.items():
            if self.family == "mixtral":
                expert, projection, kind = name.split(".")
                name = f"{expert}.{_MIXTRAL_PROJECTIONS[projection]}.{kind}"
            parts[f"{gate.split('.')[0]}.experts.{name}"] = tensor
        if self.family == "gpt_oss":
            parts[f"{gate}.bias"] = block.bias.bfloat16()
        if self.family == "deepseek":
            parts[f"{gate}.e_score_correction_bias"] = block.bias
            for name, tensor in block.shared.tensors.items():
                parts[f"mlp.shared_experts.{name.removeprefix('0.')}"] = tensor
        return parts

    def config(self):
        heads = self.hidden // HEAD
        config = {
            **FAMILIES[self.family],
            _EXPERT_COUNTS.get(self.family, "num_local_experts"): self.experts,
            "num_experts_per_tok": self.top_k,
            "hidden_size": self.hidden,
            "intermediate_size": self.width,
            "moe_intermediate_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": HEAD,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 256,
            "dtype": "bfloat16",
        }
        if quantisation := checkpoints.CONFIGS[self.kind]:
            dense = [*self._projections(), "mlp.gate"]
            names = [f"model.layers.{i}.{name}" for i in range(self.layers) for name in dense]
            key = _UNQUANTISED_KEYS.get(quantisation["quant_method"], "ignored_layers")
            config["quantization_config"] = {**quantisation, key: [*names, "lm_head"]}
        return config


def _unquantised(experts, family):
    if family != "gpt_oss":
        stacks = zip(checkpoints.PROJECTIONS, (experts.gate, experts.up, experts.down), strict=True)
        return {f"{i}.{name}.weight": one for name, stack in stacks for i, one in enumerate(stack)}
    return {
        "gate_up_proj": torch.stack([experts.gate, experts.up], 2).flatten(1, 2).mT,
        "gate_up_proj_bias": torch.stack([experts.gate_bias, experts.up_bias], 2).flatten(1),
        "down_proj": experts.down.mT,
        "down_proj_bias": experts.down_bias,
    }
