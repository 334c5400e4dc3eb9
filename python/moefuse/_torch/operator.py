"""Calls the operators with tensors by name."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from moefuse._torch import private
from moefuse._torch.registration import MOE, ROUTE


class Result(NamedTuple):
    """`ids` and `weights` are [T, k]. `counts` is [E], or empty unless it was asked for."""

    y: Tensor
    ids: Tensor
    weights: Tensor
    counts: Tensor


def moe(spec: str, x: Tensor, tensors: Mapping[str, Tensor], count: bool = False) -> Result:
    """The layer's output for `x` ([T, H]), with gradients.

    `tensors` has the weights and the call's other inputs, by the names that `Experts`, `Layer` and
    their calls give them. The shared expert's start with "shared.". With "ids" and "weights" among
    them, no router runs.
    """
    _refuse_tangents(x, tensors)
    y, ids, weights, counts = MOE(x, list(tensors.values()), " ".join(tensors), spec, count)
    if "ids" in tensors:
        return Result(y, tensors["ids"], tensors["weights"], counts)
    return Result(y, ids, weights, counts)


def route(spec: str, x: Tensor, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The ids and weights that `moe` uses for the same arguments, to the bit, with gradients."""
    _refuse_tangents(x, tensors)
    choice: tuple[Tensor, Tensor] = ROUTE(x, list(tensors.values()), " ".join(tensors), spec)
    return choice


def _refuse_tangents(x: Tensor, tensors: Mapping[str, Tensor]) -> None:
    """PyTorch takes the tangent of an operator's output to be zero, and says nothing."""
    if private.may_have_tangents() and any(
        unpack_dual(tensor).tangent is not None for tensor in (x, *tensors.values())
    ):
        raise RuntimeError("moefuse has no forward-mode derivatives")
