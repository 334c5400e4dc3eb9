"""Records the experts that a model chose, and has it use them again."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from moefuse._transformers.bare import core_of
from moefuse._transformers.block import FusedBlock
from moefuse._transformers.classes import has_foreign_forward, take_over
from moefuse._transformers.experts import FusedExperts, uses_experts_implementation
from moefuse._transformers.patch import blocks_of
from moefuse._transformers.router import FusedRouter, SteeredRouter
from moefuse._transformers.tapes import Recording, Recordings, Replay, Replays


@contextmanager
def record_routing(model: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Gives a dict from each block's name to the ids that ran: int32, [tokens, k].

    This thread's calls are appended in order. A checkpoint's recomputation adds nothing.
    """
    routes: dict[str, torch.Tensor] = {}
    with ExitStack() as stack:
        for name, block in _require_blocks(model).items():
            recording = Recording(name, routes)
            for module in [block] if isinstance(block, FusedBlock) else _experts_of(name, block):
                stack.enter_context(Recordings.opened(module, recording))
        yield routes


@contextmanager
def replay_routing(model: torch.nn.Module, routes: Mapping[str, Any]) -> Iterator[None]:
    """The blocks that `routes` names use its ids, in order, which their routers still weigh.

    It holds for this thread's calls. A backward pass and its recomputations reuse the forward
    call's ids, even after the `with` has ended.
    """
    blocks = _require_blocks(model)
    if not isinstance(routes, Mapping) or not routes:
        got = "an empty one" if isinstance(routes, Mapping) else type(routes).__name__
        raise ValueError(f"routes: expected a dict from block names to ids, got {got}")
    for name in routes.keys() - blocks.keys():
        raise ValueError(f"routes: expected block names like {next(iter(blocks))!r}, got {name!r}")
    replays = [Replay(name, _require_ids(name, ids)) for name, ids in routes.items()]
    with ExitStack() as stack:
        for replay in replays:
            for router in _routers_of(replay.name, blocks[replay.name]):
                stack.enter_context(Replays.opened(router, replay))
        yield
    for replay in replays:
        if replay.used < len(replay.ids):
            used = f"{replay.used} of the {len(replay.ids)} tokens"
            warnings.warn(f"the replay used only {used} in routes[{replay.name!r}]", stacklevel=3)
            break


def _require_blocks(model: torch.nn.Module) -> dict[str, Any]:
    blocks = blocks_of(model)
    if not blocks:
        raise ValueError(f"model: expected MoE blocks, got a {type(model).__name__} with none")
    return blocks


def _require_ids(name: str, given: Any) -> torch.Tensor:
    ids = torch.as_tensor(given)
    if ids.dim() != 2 or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        got = f"{ids.dtype} {list(ids.shape)}"
        raise ValueError(f"routes[{name!r}]: expected integers of shape [tokens, k], got {got}")
    return ids if ids.dtype in (torch.int32, torch.int64) else ids.long()


def _experts_of(name: str, block: Any) -> list[Any]:
    """There are several where an adapter has copied them."""
    found = [
        module
        for module in block.experts.modules()
        if isinstance(module, FusedExperts) or uses_experts_implementation(module)
    ]
    if not found:
        raise ValueError(f"model: expected blocks that moefuse runs, got {name!r}; see patch")
    return found


def _routers_of(name: str, block: Any) -> list[Any]:
    if isinstance(block, FusedBlock):
        router = getattr(block, block.moefuse.router_module)
        found = [module for module in router.modules() if isinstance(module, FusedRouter)]
    else:
        found = _steered_routers_of(name, block)
    if not found:
        raise ValueError(f"routes[{name!r}]: moefuse cannot reach this block's router")
    return found


def _steered_routers_of(name: str, block: Any) -> list[Any]:
    num_experts = len(core_of(_experts_of(name, block)[0], ["down_proj"]).down_proj)
    num_experts += getattr(block, "zero_expert_num", None) or 0
    routers = [block._modules.get(child) for child in ("gate", "router")]
    routers = [router for router in routers if router and not has_foreign_forward(router)][:1]
    for router in routers:
        take_over(router, SteeredRouter, num_experts)
    return routers
