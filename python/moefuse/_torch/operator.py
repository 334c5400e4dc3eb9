"""Calls the operators with tensors by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.jit import is_tracing  # type: ignore[attr-defined]

from moefuse._torch import private
from moefuse._torch.registration import MOE, ROUTE


class Result(NamedTuple):
    """`ids` and `weights` are [T, k]. `counts` is [E], or None unless it was asked for."""

    y: Tensor
    ids: Tensor
    weights: Tensor
    counts: Tensor | None


def output(spec: str, x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    """The layer's output for `x` ([T, H]), with gradients.

    `tensors` has the weights and the call's other inputs, by the names that `Experts`, `Layer` and
    their calls give them. The shared expert's start with "shared.". With "ids" and "weights" among
    them, no router runs.
    """
    # A backward pass that finds no record has to route again. `torch.jit.trace` wants the same
    # graph with and without gradients.
    record = (torch.is_grad_enabled() or is_tracing()) and "ids" not in tensors
    return _call(MOE, spec, x, tensors, record, False)[0]


def moe(spec: str, x: Tensor, tensors: Mapping[str, Tensor], count: bool = False) -> Result:
    """`output`, with the routing that ran."""
    y, *rest = _call(MOE, spec, x, tensors, "ids" not in tensors, count)
    ids, weights = (tensors["ids"], tensors["weights"]) if "ids" in tensors else rest[:2]
    return Result(y, ids, weights, rest[-1] if count else None)


def route(spec: str, x: Tensor, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The ids and weights that `moe` uses, to the bit, with gradients. It needs no experts."""
    weights, ids = _call(ROUTE, spec, x, tensors)
    return ids, weights


def _call(
    operator: Any, spec: str, x: Tensor, tensors: Mapping[str, Tensor], *flags: bool
) -> list[Tensor]:
    values = list(tensors.values())
    # PyTorch takes the tangent of an operator's output to be zero, and says nothing.
    if private.may_have_tangents() and any(unpack_dual(t)[1] is not None for t in (x, *values)):
        raise RuntimeError("moefuse has no forward-mode derivatives")
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return list(operator(x, values, " ".join(tensors), spec, *flags))
    with private.below_autograd():
        return list(operator(x, values, " ".join(tensors), spec, *flags))
