"""Runs a long batch in parts, since a call's scratch memory is taken from the engine's KV cache."""

from collections.abc import Callable
from typing import Any

import torch

# With this many slots for each expert, a larger part gains next to nothing.
_SLOTS = 1024
_LEAST_LIMIT = 8192


def longest_part(experts: int, top_k: int) -> int:
    return max(_LEAST_LIMIT, _SLOTS * experts // top_k)


def in_parts(
    call: Callable[..., torch.Tensor], limit: int, x: torch.Tensor, *rows: Any, **named_rows: Any
) -> torch.Tensor:
    """`call(x, *rows, **named_rows)`, to the bit, in equal parts of at most `limit` tokens.

    Each further argument is None, a tensor with a row for each token, or a tuple of those.
    """
    tokens = x.shape[0]
    if tokens <= limit:
        return call(x, *rows, **named_rows)
    out, count = torch.empty_like(x), -(-tokens // limit)
    for index in range(count):
        part = slice(tokens * index // count, tokens * (index + 1) // count)
        named = {name: _cut(value, part) for name, value in named_rows.items()}
        call(x[part], *_cut(rows, part), out=out[part], **named)
    return out


def _cut(value: Any, part: slice) -> Any:
    if isinstance(value, tuple):
        return tuple(_cut(item, part) for item in value)
    return None if value is None else value[part]
