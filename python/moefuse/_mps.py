"""Runs the Metal kernels on PyTorch's `mps` tensors, through `torch.mps.compile_shader`.

PyTorch binds argument i to buffer i: a tensor from its first element, without its strides, and an
int as 64 bits. `threads` is the exact grid, in threads and not in threadgroups.
"""

import math
import sys
from functools import lru_cache
from typing import Any

from moefuse._native import native
from moefuse._spec import Activation, Routing, by_name

_LANES = 32


def holds(tensor: Any) -> bool:
    return bool(getattr(tensor, "is_mps", False))


def route(routing: Routing, logits: Any, selection_bias: Any, ids: Any, weights: Any) -> None:
    """`ids` and `weights` are packed, with the leading axes of `logits`."""
    experts = routing.num_experts
    if logits.dim() < 2 or logits.shape[-1] != experts:
        raise ValueError(
            f"logits: expected shape [T, E] with E = {experts}, got {list(logits.shape)}"
        )
    if selection_bias is not None:
        _check_bias(selection_bias, experts)
    kernel = _kernel("route", routing, _dtype(logits), selection_bias is not None)
    if kernel.thread_execution_width != _LANES:
        raise RuntimeError(
            f"mps: expected a GPU with SIMD groups of {_LANES} lanes, as Apple's have, "
            f"got {kernel.thread_execution_width}"
        )
    tokens = math.prod(logits.shape[:-1])
    rows = logits.detach().reshape(tokens, experts)
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    tensors = rows, ids.view(tokens, routing.top_k), weights.view(tokens, routing.top_k)
    # Metal wants every buffer bound, even one that is never read.
    bias = weights if selection_bias is None else selection_bias.detach().contiguous()
    _dispatch(kernel, (_LANES, tokens), tensors, bias)


def activate(activation: Activation, gate: Any, up: Any, out: Any) -> None:
    """All are [T, I], with adjacent columns."""
    tensors = gate, up, out
    kernel = _kernel("activate", activation, *map(_dtype, tensors))
    _dispatch(kernel, out.shape[::-1], tensors)


def reduce(values: Any, weights: Any, out: Any) -> None:
    """[T, k, H] and [T, k] into [T, H], all with adjacent columns."""
    tensors = values, weights, out
    kernel = _kernel("reduce", None, *map(_dtype, tensors))
    _dispatch(kernel, out.shape[::-1], tensors, values.stride(1), values.shape[1])


def _dispatch(kernel: Any, grid: tuple[int, int], tensors: tuple[Any, ...], *rest: Any) -> None:
    """Every kernel takes three tensors, then their strides from one token to the next."""
    if 0 in grid:
        return
    strides = (tensor.stride(0) for tensor in tensors)
    width = min(grid[0], kernel.max_threads_per_threadgroup)
    kernel(*tensors, *strides, *rest, threads=list(grid), group_size=[width, 1])


@lru_cache
def _kernel(name: str, spec: Routing | Activation | None, *types: str | bool) -> Any:
    shader = getattr(native, "activation_shader" if name == "activate" else f"{name}_shader")
    source = str(shader(*(() if spec is None else by_name(spec)), *types))
    return getattr(sys.modules["torch"].mps.compile_shader(source), f"moefuse_{name}")


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _check_bias(bias: Any, experts: int) -> None:
    if not holds(bias):
        place = getattr(bias, "device", type(bias).__name__)
        raise ValueError(f"selection_bias: expected a tensor on mps, like logits, got {place}")
    if bias.shape != (experts,) or _dtype(bias) != "float32":
        raise ValueError(
            f"selection_bias: expected float32 of shape [{experts}], "
            f"got {_dtype(bias)} of shape {list(bias.shape)}"
        )
