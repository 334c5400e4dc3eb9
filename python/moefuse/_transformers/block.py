"""The `forward` of a patched block. Each call takes the fastest of three ways that is right.

- Whole: nothing is attached to a module in the block, and one launch stands in for them all.
- Watched: the router has forward hooks. It is called, and the experts run with what comes back.
- By parts: Transformers' code calls every child, so that whatever is attached to one takes effect.
  The router and the experts still reach the operator, through their own `forward`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moefuse._torch import moe, private
from moefuse._torch.spec import OF_ROUTER
from moefuse._transformers.classes import Fused
from moefuse._transformers.direct import output, output_like
from moefuse._transformers.experts import drop_unread_matrices, takes_experts
from moefuse._transformers.layout import Latent
from moefuse._transformers.reader import Reader
from moefuse._transformers.router import RouterPlan, resized, with_replay
from moefuse._transformers.triton_mxfp4 import forward_by_parts

_FOR_ROUTING = (*OF_ROUTER, "token_ids", "router_input")


@dataclass(frozen=True)
class Manners:
    """How a family's block calls its router, and what it returns."""

    # Whether each of these is [T, H], whatever the shape of the block's input.
    router_gets_rows: bool
    returns_rows: bool
    # The part of the router's result that the block returns beside its output, if any.
    also_returns: str
    # What the block multiplies the routed sum by, and its router therefore leaves out.
    late_scale: float


@dataclass(frozen=True)
class BlockPlan:
    reader: Reader
    spec: str
    router_module: str
    router: RouterPlan
    manners: Manners
    latent: Latent | None
    has_shared: bool
    has_identity_experts: bool
    has_jitter: bool
    takes_input_ids: bool
    has_left_triton: bool = False


class FusedBlock(Fused):
    moefuse: BlockPlan

    def forward(self, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        plan = self.moefuse
        tensors: dict[str, Tensor] = {}
        if plan.router.argument == "token_ids":
            tensors["token_ids"] = _token_ids(others, named)
        if not (
            ((others or named) and not _are_input_ids(plan, others, named))
            or (plan.has_jitter and self.training)
            or private.has_global_hooks()
            or plan.reader.read(self, tensors)
        ):
            result = _fused(self, plan, hidden_states, tensors)
            if result is not None:
                return result
        by_parts = partial(forward_by_parts, self) if plan.has_left_triton else super().forward
        if self.moefuse_recordings is None:
            return by_parts(hidden_states, *others, **named)
        return _recorded(self, by_parts, hidden_states, *others, **named)


def _are_input_ids(plan: BlockPlan, others: Any, named: dict[str, Any]) -> bool:
    """Any other argument is for Transformers' code to take or refuse."""
    is_one = len(others) + len(named) == 1 and (bool(others) or "input_ids" in named)
    return plan.takes_input_ids and is_one


def _token_ids(others: Any, named: dict[str, Any]) -> Any:
    token_ids = others[0] if others else named.get("input_ids")
    if token_ids is None:
        raise ValueError("input_ids: expected token ids, which this layer routes by, got None")
    return token_ids.reshape(-1)


def _fused(block: Any, plan: BlockPlan, hidden_states: Tensor, tensors: dict[str, Tensor]) -> Any:
    """The block's result, or None if it has to run by parts."""
    router = block._modules[plan.router_module]
    hooks = _active_hooks(router)
    can_steer = any(not _only_collects(hook) for hook in hooks) if hooks else False
    if can_steer and "scores" in plan.router.result.parts:
        # A hook may give a token any number of experts.
        return None
    replays = router.moefuse_replays
    # These cannot learn of a refusal by trying: hooks would fire twice, or a replay move on.
    must_ask = hooks or replays is not None or torch.compiler.is_compiling()
    if must_ask and not takes_experts(tensors["down"]):
        return None
    second = plan.manners.also_returns
    if second and not (hooks or _may_be_read(block)):
        second = ""
    if plan.has_identity_experts:
        drop_unread_matrices(tensors)
    num_experts = int(tensors["router_weight"].shape[0])
    top_k = getattr(router, "top_k", plan.router.routing.top_k)
    spec = resized(plan.spec, num_experts, top_k)

    wants_routing = hooks or second or replays is not None or block.moefuse_recordings is not None
    if not (wants_routing or plan.latent is not None or "token_ids" in tensors):
        return _output_alone(plan, spec, hidden_states, tensors)

    rows = hidden_states.reshape(-1, hidden_states.shape[-1])
    x = rows
    if plan.latent is not None:
        x, tensors["router_input"] = plan.latent.before(block, rows), rows
    if hooks:
        arguments = [tensors[plan.router.argument]] if plan.router.argument else []
        routed = router(rows if plan.manners.router_gets_rows else hidden_states, *arguments)
        ids, weights = plan.router.result.choice(routed, top_k)
        y = _watched(plan, spec, x, tensors, ids, weights, can_steer)
    else:
        replay = None if replays is None else replays.take(rows, num_experts, top_k)
        try:
            if block.moefuse_recordings is None and second != "weights":
                y = output(spec, x, with_replay(tensors, replay))
            else:
                y, ids, weights, _ = moe(spec, x, with_replay(tensors, replay))
        except ValueError:
            # By parts, the child that is at fault warns.
            if replay is not None:
                raise
            return None
        routed = None

    if block.moefuse_recordings is not None:
        block.moefuse_recordings.append(ids)
    if plan.latent is not None:
        y = plan.latent.after(block, rows, y)
    if not plan.manners.returns_rows:
        y = y.view_as(hidden_states)
    if not plan.manners.also_returns:
        return y
    if second != "logits":
        return y, weights.to(y.dtype) if second else None
    result = plan.router.result
    return y, routed[result.parts.index("logits")] if routed else result.logits(rows, tensors)


def _output_alone(plan: BlockPlan, spec: str, x: Tensor, weights: dict[str, Tensor]) -> Any:
    """`_fused` for the usual call, which has nothing to do around the launch."""
    if plan.manners.returns_rows:
        x = x.reshape(-1, x.shape[-1])
    try:
        y = output_like(spec, x, weights)
    except ValueError:
        return None
    return (y, None) if plan.manners.also_returns else y


def _watched(
    plan: BlockPlan,
    spec: str,
    x: Tensor,
    tensors: dict[str, Tensor],
    ids: Tensor,
    weights: Tensor,
    can_steer: bool,
) -> Tensor:
    """The output for the router's result. Tokens that no hook changed get the whole layer's bits.

    With given weights the operator rounds the routed sum before it adds a shared expert. So the
    whole layer runs too, and serves the tokens whose weights it finds to be its own.
    """
    if not can_steer:
        return output(spec, x, with_replay(tensors, ids))
    if plan.manners.late_scale != 1:
        weights = weights * plan.manners.late_scale
    given = {name: tensor for name, tensor in tensors.items() if name not in _FOR_ROUTING}
    if not plan.has_shared:
        return output(spec, x, {**given, "ids": ids, "weights": weights})
    with torch.no_grad():
        spec = resized(spec, len(tensors["router_weight"]), int(ids.shape[1]))
        whole = moe(spec, x, with_replay(tensors, ids))
    is_kept = (whole.weights == weights).all(1, keepdim=True)
    if not torch.is_grad_enabled():
        changed = {"ids": ids.masked_fill(is_kept, -1), "weights": weights}
        return torch.where(is_kept, whole.y, output(spec, x, {**given, **changed}))
    y = output(spec, x, {**given, "ids": ids, "weights": weights})
    return torch.where(is_kept, whole.y + (y - y.detach()), y)


def _may_be_read(block: Any) -> bool:
    """Decoder layers drop a block's second result, which would cost the host 25 us or more."""
    return torch.is_grad_enabled() or torch.compiler.is_compiling() or bool(_active_hooks(block))


def _only_collects(hook: Any) -> bool:
    """Transformers' hook for `output_router_logits`."""
    return getattr(hook, "__name__", None) == "output_capturing_hook"


def _active_hooks(module: Any) -> list[Any]:
    """Transformers never removes its hooks, which do nothing unless a call asks for outputs."""
    hooks = private.forward_hooks(module)
    # A checkpoint's recomputation asks for nothing, but must take the same way as the first call.
    if not hooks or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return hooks
    if private.transformers_is_collecting():
        return hooks
    return [hook for hook in hooks if not _only_collects(hook)]


@torch.compiler.disable
def _recorded(block: Any, forward: Any, *arguments: Any, **named: Any) -> Any:
    """Runs by parts. The hook is the router's last, so it sees what the others have made."""
    plan, recordings = block.moefuse, block.moefuse_recordings

    def append(router: Any, _: Any, result: Any) -> None:
        top_k = getattr(router, "top_k", plan.router.routing.top_k)
        recordings.append(plan.router.result.choice(result, top_k)[0])

    if recordings is None or not recordings.is_for_caller():
        return forward(*arguments, **named)
    with getattr(block, plan.router_module).register_forward_hook(append):
        return forward(*arguments, **named)
