"""Layers that span the ranks of a torch.distributed group. Importing this needs no PyTorch."""

import json
import sys
from collections.abc import Callable
from typing import Any

from moefuse._native import native

TIMEOUT_SECONDS = 60.0

# A function of a member's name, and then of its arguments.
Members = Callable[..., Any]


def experts_of(group: Any, num_experts: int) -> range:
    """The experts that this rank holds, of `num_experts` that have weights."""
    return range(*json.loads(native.range_of_experts(*place_in(group), num_experts)))


def is_alone(group: Any, max_tokens: int | None) -> bool:
    if group is None and max_tokens is not None:
        raise ValueError(f"max_tokens: expected None without a group, got {max_tokens!r}")
    return group is None


def place_in(group: Any) -> tuple[int, int]:
    """This rank, and their number."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not isinstance(group, distributed.ProcessGroup):
        raise ValueError(
            "group: expected a torch.distributed process group that holds this rank, got"
            f" {type(group).__name__}"
        )
    return group.rank(), group.size()


def join(shard: Members, group: Any, max_tokens: int | None, timeout: float) -> Members:
    """The members of a layer, once every rank has made its own."""
    from moefuse._transport import SymmetricBuffer, Transport

    transport = Transport(group, shard("device"), timeout)
    if max_tokens is not None:
        layer: Members = SymmetricBuffer.fitting(shard, transport, max_tokens).bind(shard)
        return layer
    members = transport.guarded(shard)("on_collectives", *transport.arguments())
    own = {"call": transport.guarded(members("call"), members("check")), "check": transport.check}
    return lambda name, *arguments: own[name] if name in own else members(name, *arguments)
