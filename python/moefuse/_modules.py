"""The `forward` of patched modules.

A patched module stays the same object, with the same children and tensors. Only its class changes,
to a subclass, so names, hooks and `state_dict` are as they were.
"""

from functools import cache
from types import MethodType
from typing import Any

import torch

from moefuse._binding import Binding, run
from moefuse._plans import BlockPlan, ExpertsPlan


def experts_implementation(module: Any, x: torch.Tensor, ids: Any, weights: Any) -> Any:
    """What `experts_implementation="moefuse"` calls."""
    return run(module, x, [ids, weights])


class Fused(torch.nn.Module):
    moefuse: Binding

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find the class by name.
        return _new_fused, type(self).__bases__, torch.nn.Module.__getstate__(self)


class FusedExperts(Fused):
    def forward(self, hidden_states: torch.Tensor, *choice: Any, **named: Any) -> Any:
        y = run(self, hidden_states, [*choice, *(named[key] for key in sorted(named))])
        return super().forward(hidden_states, *choice, **named) if y is None else y


class FusedBlock(Fused):
    # What the original returned: [T, H] for any input, and a pair with its router's second result.
    returns_rows: bool
    returns_pair: bool

    def forward(self, hidden_states: torch.Tensor, *others: Any, **named: Any) -> Any:
        plan = self.moefuse.plan
        assert isinstance(plan, BlockPlan)
        token_ids = others[0] if others else named.get("input_ids")
        if plan.table and token_ids is None:
            raise ValueError("input_ids: expected token ids, which this layer routes by, got None")
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        y = plan.output(self, x, token_ids, lambda rows, extras: run(self, rows, extras))
        if y is None:
            return super().forward(hidden_states, *others, **named)

        # Transformers collects `router_logits` with hooks, which fire only if the router runs.
        router = getattr(self, plan.router_module)
        is_watched = router._forward_hooks or (self.returns_pair and self._forward_hooks)
        routed = router(x, *plan.router_arguments(self, token_ids)) if is_watched else (None, None)
        y = y if self.returns_rows else y.view(hidden_states.shape)
        return (y, routed[1]) if self.returns_pair else y


def take_over(module: Any, plan: BlockPlan | ExpertsPlan, can_fall_back: bool = True) -> None:
    module.moefuse = Binding(plan, can_fall_back).train(module.training)
    front = FusedBlock if isinstance(plan, BlockPlan) else FusedExperts
    module.__class__ = _fused_class(front, module.__class__)
    # Accelerate wraps `forward` to move inputs between devices, and keeps the old one here.
    if "_old_forward" in vars(module):
        module._old_forward = MethodType(front.forward, module)
    else:
        vars(module).pop("forward", None)


@cache
def _fused_class(front: type, original: type) -> type:
    return type(f"Fused{original.__name__}", (front, original), {})


def _new_fused(front: type, original: type) -> object:
    return object.__new__(_fused_class(front, original))
