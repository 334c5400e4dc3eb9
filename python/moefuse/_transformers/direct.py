"""Spares a block the dispatcher where that has nothing to do but call the operator's kernel.

Its way from Python and back takes a quarter of the host's time for the block.
"""

import torch
from torch import Tensor

from moefuse._torch import operator, private
from moefuse._torch.forward import form_of, layer_for, run_moe

_PLAIN = {torch.nn.Parameter, Tensor}


def output(spec: str, x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    """As the operator's `output`."""
    values = list(tensors.values())
    if _needs_dispatcher(x, values):
        return operator.output(spec, x, tensors)
    return run_moe(x, values, " ".join(tensors), spec, False, False)[0]


def output_like(spec: str, x: Tensor, weights: dict[str, Tensor]) -> Tensor:
    """For a whole layer with no other input than `x`, which keeps its leading axes.

    The library takes those itself. A view each way would add a tenth to the host's time.
    """
    values = list(weights.values())
    if _needs_dispatcher(x, values) or x.dim() not in (2, 3) or not x.is_contiguous():
        return operator.output(spec, x.reshape(-1, x.shape[-1]), weights).view_as(x)
    y: Tensor = layer_for(x, form_of(" ".join(weights), spec), values)(x)
    return y


def _needs_dispatcher(x: Tensor, values: list[Tensor]) -> bool:
    return (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *values)))
        or type(x) is not Tensor
        or not (x.is_cuda or x.is_cpu)
        or not _PLAIN.issuperset(map(type, values))
        or private.is_dispatch_observed()
    )
