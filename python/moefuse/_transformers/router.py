"""The `forward` of a patched block's router, which runs whenever something needs its result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from moefuse._spec import Routing
from moefuse._torch import describe, route
from moefuse._torch.formulas import routing_weights
from moefuse._torch.spec import parse
from moefuse._transformers.classes import Fused, warn_of_handing_back
from moefuse._transformers.experts import takes_experts
from moefuse._transformers.reader import ATTACHED, Reader


@dataclass(frozen=True)
class RouterResult:
    """The form of the tuple that a family's router returns."""

    # "logits", "ids" and "weights" in some order. Llama-4 has "scores": [T, E], 0 if not chosen.
    parts: tuple[str, ...]
    has_float32_logits: bool

    def logits(self, x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        weight, bias = tensors["router_weight"], tensors.get("logit_bias")
        dtype = torch.float32 if self.has_float32_logits else weight.dtype
        bias = None if bias is None else bias.to(dtype)
        return functional.linear(x.to(dtype), weight.to(dtype), bias)

    def packed(self, logits: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        parts = {"logits": logits, "ids": ids, "weights": weights}
        if "scores" in self.parts:
            chosen = weights.to(logits.dtype)
            parts["scores"] = torch.zeros_like(logits).scatter_add(1, ids.clamp_min(0), chosen)
        return tuple(parts[name] for name in self.parts)

    def choice(self, result: Any, top_k: int) -> tuple[Tensor, Tensor]:
        """The ids and the weights."""
        if "scores" not in self.parts:
            return result[self.parts.index("ids")], result[self.parts.index("weights")]
        weights, ids = result[self.parts.index("scores")].topk(top_k)
        return ids, weights


@dataclass(frozen=True)
class RouterPlan:
    reader: Reader
    routing: Routing
    spec: str
    result: RouterResult
    # The operand that the block hands over after the hidden states, if any.
    argument: str


class FusedRouter(Fused):
    moefuse: RouterPlan

    def forward(self, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        plan = self.moefuse
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        top_k = getattr(self, "top_k", plan.routing.top_k)
        tensors: dict[str, Tensor] = {}
        reason = plan.reader.read(self, tensors)
        num_experts = plan.routing.num_experts if reason else len(tensors["router_weight"])
        replays = self.moefuse_replays
        replay = None if replays is None else replays.take(x, num_experts, top_k)

        given = [value for value in (*others, *named.values()) if value is not None]
        # A model in a dtype or on a device that the library refuses is all Transformers'.
        is_taken = not reason and (takes_experts(x) or takes_experts(tensors["router_weight"]))
        if is_taken and len(given) == bool(plan.argument):
            tensors.update({plan.argument: given[0].reshape(-1)} if given else {})
            try:
                spec = resized(plan.spec, num_experts, top_k)
                return _routed(plan, spec, x, with_replay(tensors, replay))
            except ValueError as error:
                reason = str(error)
        if reason and not reason.endswith(ATTACHED):
            warn_of_handing_back(self, reason)
        forward = super().forward
        if replay is None:
            return forward(hidden_states, *others, **named)
        return _steered(replay, num_experts, forward, hidden_states, *others, **named)


class SteeredRouter(Fused):
    """A router that stays in PyTorch, and takes a replay's ids in place of its `topk`."""

    # The number of experts.
    moefuse: int

    def forward(self, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        forward, replays = super().forward, self.moefuse_replays
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        replay = None if replays is None else replays.take(x, self.moefuse, None)
        if replay is None:
            return forward(hidden_states, *others, **named)
        return _steered(replay, self.moefuse, forward, hidden_states, *others, **named)


@torch.compiler.assume_constant_result
def resized(spec: str, num_experts: int, top_k: int) -> str:
    """`spec`, for the sizes that a router has now."""
    return _resized(spec, num_experts, top_k)


def with_replay(tensors: dict[str, Tensor], ids: Tensor | None) -> dict[str, Tensor]:
    if ids is None:
        return tensors
    kept = {name: t for name, t in tensors.items() if name not in ("expert_table", "token_ids")}
    return {**kept, "replay": ids}


@lru_cache(maxsize=1024)
def _resized(text: str, num_experts: int, top_k: int) -> str:
    spec = parse(text)
    assert spec.routing is not None
    routing = replace(spec.routing, num_experts=num_experts, top_k=top_k)
    return describe(routing, spec.experts, spec.shared)


def _routed(plan: RouterPlan, spec: str, x: Tensor, tensors: dict[str, Tensor]) -> Any:
    """The weights stay in FP32, so that the experts give the bits of the whole layer."""
    ids, weights = route(spec, x.detach(), {name: t.detach() for name, t in tensors.items()})
    logits = plan.result.logits(x, tensors)
    if logits.requires_grad:
        # As in Transformers, the weights' gradient goes through the logits that hooks are shown.
        again = routing_weights(plan.routing, logits.float(), ids)
        weights = weights + (again - again.detach())
    return plan.result.packed(logits, ids.long(), weights)


@torch.compiler.disable
def _steered(ids: Tensor, num_experts: int, forward: Any, *arguments: Any, **named: Any) -> Any:
    with _TopK(ids, num_experts) as mode:
        result = forward(*arguments, **named)
    if mode.calls != 1:
        raise ValueError(
            f"routes: expected a router that picks {ids.shape[1]} of {num_experts} experts with one"
            f" topk, got a {type(forward.__self__).__name__} that does not"
        )
    return result


class _TopK(TorchFunctionMode):
    """Has the `topk` over all experts choose `ids`."""

    def __init__(self, ids: Tensor, num_experts: int) -> None:
        super().__init__()
        self._ids, self._shape = ids, (len(ids), num_experts)
        self._masked: Any = None
        self._unmasked: Any = None
        self.calls = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        result = function(*arguments, **(named or {}))
        if function is Tensor.masked_fill:
            # A replayed expert keeps its score, even in a group that the router would leave out.
            self._masked, self._unmasked = result, arguments[0]
        is_topk = function in (torch.topk, Tensor.topk)
        if not is_topk or (arguments[0].shape, result[1].shape) != (self._shape, self._ids.shape):
            return result
        self.calls += 1
        scores = self._unmasked if arguments[0] is self._masked else arguments[0]
        return type(result)((scores.gather(1, self._ids), self._ids))
