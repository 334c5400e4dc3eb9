"""GGUF models of real families with seeded random weights, for llama.cpp's programs to run."""

import ctypes
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

# The i-quants are slow to make, so rows repeat after this many.
_DISTINCT_ROWS = 509
_VOCABULARY = 256
_MAMBA_HEADS, _MAMBA_KERNEL, _MAMBA_STATE = 4, 4, 16

_Shape = tuple[int, ...]
# Names, shapes and formats.
_Tensors = Iterator[tuple[str, _Shape, str]]


@dataclass(frozen=True)
class Model:
    """`layers` counts MoE layers. The fields from `gate_up` on are GGUF's formats.

    `family` is "qwen3moe", "gpt-oss", "dots1", "gemma4", "nemotron_h_moe" or "smallthinker".
    """

    family: str
    layers: int = 2
    hidden: int = 256
    inner: int = 256
    experts: int = 16
    top_k: int = 4
    heads: int = 4
    kv_heads: int = 4
    head_width: int = 64
    # The width of Nemotron's experts' input and output, if it is not `hidden`.
    latent: int | None = None
    gate_up: str = "F32"
    down: str = "F32"
    router: str = "F32"
    dense: str = "F32"
    # Where they differ from `gate_up` and `down`.
    up: str | None = None
    last_down: str | None = None


def _attention(model: Model) -> _Tensors:
    queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
    for name, rows in (("q", queries), ("k", keys), ("v", keys)):
        yield f"attn_{name}.weight", (rows, model.hidden), model.dense
    yield "attn_output.weight", (model.hidden, queries), model.dense
    if model.family in ("qwen3moe", "dots1", "gemma4"):
        yield from _vectors(model.head_width, "attn_q_norm.weight", "attn_k_norm.weight")
    if model.family == "gpt-oss":
        yield "attn_sinks.weight", (model.heads,), "F32"
        yield "attn_output.bias", (model.hidden,), "F32"


def _vectors(width: int, *names: str) -> _Tensors:
    return ((name, (width,), "F32") for name in names)


def _shared_expert(model: Model, suffix: str, *inputs: str) -> _Tensors:
    for name in inputs:
        yield f"ffn_{name}{suffix}.weight", (model.inner, model.hidden), model.dense
    yield f"ffn_down{suffix}.weight", (model.hidden, model.inner), model.dense


def _moe(model: Model, down: str) -> _Tensors:
    hidden, inner, experts = model.hidden, model.inner, model.experts
    width = model.latent or hidden
    yield "ffn_gate_inp.weight", (experts, hidden), model.router
    yield "ffn_down_exps.weight", (experts, width, inner), down
    if model.family == "gemma4":
        yield "ffn_gate_up_exps.weight", (experts, 2 * inner, width), model.gate_up
        yield "ffn_down_exps.scale", (experts,), "F32"
        norms = ("ffn", "post_attention", "post_ffw")
        yield from _vectors(hidden, "ffn_gate_inp.scale", *(f"{x}_norm.weight" for x in norms))
        yield from _vectors(hidden, "post_ffw_norm_1.weight", "post_ffw_norm_2.weight")
        yield from _vectors(hidden, "pre_ffw_norm_2.weight")
        yield from _shared_expert(model, "", "gate", "up")
        return
    yield "ffn_up_exps.weight", (experts, inner, width), model.up or model.gate_up
    if model.family == "nemotron_h_moe":
        yield "exp_probs_b.bias", (experts,), "F32"
        yield from _shared_expert(model, "_shexp", "up")
        if model.latent:
            yield "ffn_latent_down.weight", (width, hidden), model.dense
            yield "ffn_latent_up.weight", (hidden, width), model.dense
        return
    yield "ffn_gate_exps.weight", (experts, inner, width), model.gate_up
    if model.family == "gpt-oss":
        yield "post_attention_norm.weight", (hidden,), "F32"
        yield "ffn_gate_inp.bias", (experts,), "F32"
        for name, rows in (("gate", inner), ("up", inner), ("down", hidden)):
            yield f"ffn_{name}_exps.bias", (experts, rows), "F32"
        return
    yield "ffn_norm.weight", (hidden,), "F32"
    if model.family == "dots1":
        yield "exp_probs_b.bias", (experts,), "F32"
        yield from _shared_expert(model, "_shexp", "gate", "up")


def _mamba(hidden: int) -> _Tensors:
    channels = hidden + 2 * _MAMBA_STATE
    yield "ssm_in.weight", (hidden + channels + _MAMBA_HEADS, hidden), "F32"
    yield "ssm_conv1d.weight", (channels, _MAMBA_KERNEL), "F32"
    yield "ssm_conv1d.bias", (channels,), "F32"
    yield "ssm_dt.bias", (_MAMBA_HEADS,), "F32"
    yield "ssm_a", (_MAMBA_HEADS, 1), "F32"
    yield "ssm_d", (_MAMBA_HEADS, 1), "F32"
    yield "ssm_norm.weight", (1, hidden), "F32"
    yield "ssm_out.weight", (hidden, hidden), "F32"


def _blocks(model: Model) -> Iterator[list[tuple[str, _Shape, str]]]:
    if model.family == "nemotron_h_moe":
        yield list(_mamba(model.hidden))
    for layer in range(1, model.layers + 1):
        down = model.last_down if model.last_down and layer == model.layers else model.down
        attention, moe = list(_attention(model)), list(_moe(model, down))
        # Nemotron gives each a block of its own.
        yield from (attention, moe) if model.family == "nemotron_h_moe" else (attention + moe,)


def _tensors(model: Model) -> _Tensors:
    yield "token_embd.weight", (_VOCABULARY, model.hidden), model.dense
    yield "output_norm.weight", (model.hidden,), "F32"
    yield "output.weight", (_VOCABULARY, model.hidden), model.dense
    if model.family == "gemma4":
        yield "rope_freqs.weight", (model.head_width // 2,), "F32"
    for block, tensors in enumerate(_blocks(model)):
        for name, shape, kind in (*_vectors(model.hidden, "attn_norm.weight"), *tensors):
            yield f"blk.{block}.{name}", shape, kind


def _random_rows(name: str, rows: int, width: int) -> NDArray[np.float32]:
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=(rows, width))
    if "norm" in name or "rope_freqs" in name:
        values = 1 + values / 10
    elif name.endswith("scale"):
        values = np.exp(values / 2)
    elif name.endswith("ssm_a"):
        values = -np.exp(values)
    elif name.endswith("bias"):
        values /= 10
    elif "token_embd" not in name:
        # Gate and up are large enough to reach gpt-oss's clamp.
        gain = 3 if name.endswith(("gate_exps.weight", "up_exps.weight")) else 1
        values *= gain / math.sqrt(width)
    return values.astype(np.float32)


def _quantise(
    ggml: ctypes.CDLL, values: NDArray[np.float32], kind: gguf.GGMLQuantizationType
) -> NDArray[np.uint8]:
    """With ggml's own code, as the `gguf` package cannot write K-quants."""
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    sizes = map(ctypes.c_int64, (0, *values.shape))
    importance = np.ones(values.shape[1], np.float32)
    given = importance.ctypes if kind.name.startswith("IQ") else None
    ggml.ggml_quantize_chunk(int(kind), values.ctypes, blocks.ctypes, *sizes, given)
    return blocks


def _describe_blocks(model: Model, writer: gguf.GGUFWriter) -> None:
    writer.add_block_count(len(list(_blocks(model))))
    if model.family != "nemotron_h_moe":
        writer.add_feed_forward_length(model.inner)
        writer.add_head_count_kv(model.kv_heads)
        return
    # Zeros tell a block's kind: Mamba, then attention and experts in turn.
    writer.add_feed_forward_length([0] + [0, model.inner] * model.layers)
    writer.add_head_count_kv([0] + [model.kv_heads, 0] * model.layers)
    writer.add_ssm_conv_kernel(_MAMBA_KERNEL)
    writer.add_ssm_inner_size(model.hidden)
    writer.add_ssm_state_size(_MAMBA_STATE)
    writer.add_ssm_time_step_rank(_MAMBA_HEADS)
    writer.add_ssm_group_count(1)


def _describe(model: Model, writer: gguf.GGUFWriter) -> None:
    _describe_blocks(model, writer)
    writer.add_context_length(4096)
    writer.add_embedding_length(model.hidden)
    writer.add_expert_feed_forward_length(model.inner)
    writer.add_expert_count(model.experts)
    writer.add_expert_used_count(model.top_k)
    writer.add_head_count(model.heads)
    writer.add_key_length(model.head_width)
    writer.add_value_length(model.head_width)
    writer.add_layer_norm_rms_eps(1e-6)
    # This tokenizer takes the longest match, so each pair of hexadecimal digits is a token.
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list([f"{token:02x}" for token in range(_VOCABULARY)])
    if model.family == "gemma4":
        writer.add_sliding_window(128)
        writer.add_sliding_window_pattern([layer % 2 == 0 for layer in range(model.layers)])
        writer.add_embedding_length_per_layer_input(0)
        writer.add_key_length_swa(model.head_width)
        writer.add_value_length_swa(model.head_width)
    if model.family == "nemotron_h_moe":
        writer.add_layer_norm_eps(1e-6)
        writer.add_expert_shared_feed_forward_length(model.inner)
        writer.add_expert_weights_norm(True)
        writer.add_expert_weights_scale(2.5)
        writer.add_moe_latent_size(model.latent or 0)
    if model.family == "smallthinker":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)
    if model.family == "gpt-oss":
        writer.add_sliding_window(128)
    if model.family == "dots1":
        writer.add_expert_shared_count(1)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_group_count(4)
        writer.add_expert_group_used_count(2)
        writer.add_expert_weights_norm(True)
        writer.add_expert_weights_scale(2.5)


def write(model: Model, path: Path, programs: Path, as_f32: bool = False) -> None:
    """`programs` is llama.cpp's bin folder. `as_f32` stores the same values, dequantised."""
    (library,) = programs.parent.glob("*/libggml-base.so")
    ggml = ctypes.CDLL(str(library))
    writer = gguf.GGUFWriter(path, model.family)
    _describe(model, writer)
    for name, (*outer, width), kind_name in _tensors(model):
        kind, rows = gguf.GGMLQuantizationType[kind_name], math.prod(outer)
        distinct = _quantise(ggml, _random_rows(name, min(rows, _DISTINCT_ROWS), width), kind)
        blocks = np.resize(distinct, (*outer, distinct.shape[1]))
        if as_f32:
            writer.add_tensor(name, gguf.dequantize(blocks, kind))
        else:
            writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
