"""Spares a block the dispatcher where that has nothing to do but call the operator's kernel.

Its way from Python and back takes a quarter of the host's time for the block.
"""

import torch
from torch import Tensor

from moefuse._torch import operator, private
from moefuse._torch.forward import run_moe

_PLAIN = {torch.nn.Parameter, Tensor}


def output(spec: str, x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    """As the operator's `output`."""
    values = list(tensors.values())
    if (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *values)))
        or type(x) is not Tensor
        or not (x.is_cuda or x.is_cpu)
        or not _PLAIN.issuperset(map(type, values))
        or private.is_dispatch_observed()
    ):
        return operator.output(spec, x, tensors)
    return run_moe(x, values, " ".join(tensors), spec, False, False)[0]
