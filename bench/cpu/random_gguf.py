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

# Quantising every row of a large model would take minutes, so rows repeat after this many.
_DISTINCT_ROWS = 2039
_VOCABULARY = 256

_Shape = tuple[int, ...]


@dataclass(frozen=True)
class Model:
    """`family` is "qwen3moe", "gpt-oss" or "dots1". The last four fields are GGUF's formats."""

    family: str
    layers: int = 2
    hidden: int = 256
    inner: int = 256
    experts: int = 16
    top_k: int = 4
    heads: int = 4
    kv_heads: int = 4
    head_width: int = 64
    gate_up: str = "F32"
    down: str = "F32"
    router: str = "F32"
    dense: str = "F32"


def _layer(model: Model) -> Iterator[tuple[str, _Shape, str]]:
    hidden, inner, experts = model.hidden, model.inner, model.experts
    queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
    yield "attn_norm.weight", (hidden,), "F32"
    for name, rows in (("q", queries), ("k", keys), ("v", keys)):
        yield f"attn_{name}.weight", (rows, hidden), model.dense
    yield "attn_output.weight", (hidden, queries), model.dense
    yield "ffn_gate_inp.weight", (experts, hidden), model.router
    yield "ffn_gate_exps.weight", (experts, inner, hidden), model.gate_up
    yield "ffn_up_exps.weight", (experts, inner, hidden), model.gate_up
    yield "ffn_down_exps.weight", (experts, hidden, inner), model.down
    if model.family == "gpt-oss":
        yield "post_attention_norm.weight", (hidden,), "F32"
        yield "attn_sinks.weight", (model.heads,), "F32"
        yield "attn_output.bias", (hidden,), "F32"
        yield "ffn_gate_inp.bias", (experts,), "F32"
        for name, rows in (("gate", inner), ("up", inner), ("down", hidden)):
            yield f"ffn_{name}_exps.bias", (experts, rows), "F32"
        return
    yield "ffn_norm.weight", (hidden,), "F32"
    yield "attn_q_norm.weight", (model.head_width,), "F32"
    yield "attn_k_norm.weight", (model.head_width,), "F32"
    if model.family == "dots1":
        yield "exp_probs_b.bias", (experts,), "F32"
        yield "ffn_gate_shexp.weight", (inner, hidden), model.dense
        yield "ffn_up_shexp.weight", (inner, hidden), model.dense
        yield "ffn_down_shexp.weight", (hidden, inner), model.dense


def _tensors(model: Model) -> Iterator[tuple[str, _Shape, str]]:
    yield "token_embd.weight", (_VOCABULARY, model.hidden), model.dense
    yield "output_norm.weight", (model.hidden,), "F32"
    yield "output.weight", (_VOCABULARY, model.hidden), model.dense
    for layer in range(model.layers):
        for name, shape, kind in _layer(model):
            yield f"blk.{layer}.{name}", shape, kind


def _random_rows(name: str, rows: int, width: int) -> NDArray[np.float32]:
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=(rows, width))
    if "norm" in name:
        values = 1 + values / 10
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
    ggml.ggml_quantize_chunk(int(kind), values.ctypes, blocks.ctypes, *sizes, None)
    return blocks


def _describe(model: Model, writer: gguf.GGUFWriter) -> None:
    writer.add_block_count(model.layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.inner)
    writer.add_expert_feed_forward_length(model.inner)
    writer.add_expert_count(model.experts)
    writer.add_expert_used_count(model.top_k)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_width)
    writer.add_value_length(model.head_width)
    writer.add_layer_norm_rms_eps(1e-6)
    # llama.cpp's tokenizer for tests, which makes a token of every five bytes.
    writer.add_tokenizer_model("test")
    writer.add_token_list([f"t{token}" for token in range(_VOCABULARY)])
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
    ggml = ctypes.CDLL(str(programs / "libggml-base.so"))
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
