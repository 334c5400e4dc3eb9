"""PyTorch cannot see an eager call, so what it would have noticed is reported here."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

_ADVICE = "Use moefuse.nn.MoE, which is a PyTorch operator"


def check_inputs(tensors: Iterable[Any], depth: int) -> None:
    """Refuses a tracer, and warns if a gradient is lost. The user is `depth` frames further up."""
    torch = sys.modules.get("torch")
    given = [tensor for tensor in tensors if torch and isinstance(tensor, torch.Tensor)]
    if torch is None or not given:
        return
    from moefuse._torch.private import may_have_tangents

    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode() is not None):
        raise RuntimeError(f"a tracer cannot record this call, and would leave it out. {_ADVICE}")
    loses_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
    if may_have_tangents():
        unpack = torch.autograd.forward_ad.unpack_dual
        loses_gradient |= any(unpack(tensor).tangent is not None for tensor in given)
    if loses_gradient:
        warnings.warn(
            f"this call records no gradient, though an input wants one. {_ADVICE}, or call it under"
            " torch.no_grad()",
            stacklevel=2 + depth,
        )


def note_writes(tensors: Iterable[Any]) -> None:
    """Autograd then refuses a backward pass that needs what they held."""
    torch = sys.modules.get("torch")
    for tensor in tensors:
        if torch and isinstance(tensor, torch.Tensor):
            torch.autograd.graph.increment_version(tensor)
