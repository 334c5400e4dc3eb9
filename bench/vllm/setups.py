"""The models, the engines that are compared on each, and the cells that are timed."""

from typing import Any, NamedTuple

Record = dict[str, Any]

MOEFUSE = "moefuse"
BATCHED_TOKENS = 16384


class Cell(NamedTuple):
    phase: str
    batch: int
    prompt_tokens: int

    @property
    def name(self) -> str:
        if self.phase == "decode":
            return f"Decode, batch {self.batch}"
        return f"Prefill, {self.batch} x {self.prompt_tokens}"


DECODE = tuple(Cell("decode", batch, 128) for batch in (1, 8, 64, 256))
PREFILL = Cell("prefill", 64, 1024)
CELLS = (*DECODE, PREFILL)

# What shapes each model in its config.json. Transformers supplies the rest.
QWEN3_30B_FP8: Record = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)],
    },
}
GPT_OSS_20B: Record = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}


class Suite(NamedTuple):
    config: Record
    # Values of vLLM's `moe_backend`.
    stock: tuple[str, ...]
    batch_invariant: bool = False
    # The least speed-up that each of CELLS should show.
    targets: tuple[float, ...] = ()

    @property
    def contenders(self) -> tuple[str, ...]:
        return (MOEFUSE, *self.stock)


SUITES = {
    "qwen3-30b": Suite(
        QWEN3_30B_FP8, ("triton", "deep_gemm"), targets=(1.15, 1.05, 1.05, 1.05, 1.1)
    ),
    "gpt-oss-20b": Suite(GPT_OSS_20B, ("triton",)),
    # vLLM's DeepGEMM back end refuses this mode.
    "qwen3-30b-invariant": Suite(QWEN3_30B_FP8, ("triton",), batch_invariant=True),
}
