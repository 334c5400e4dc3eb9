"""The elementwise steps of docs/numerics.md in PyTorch, for autograd to differentiate."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from moefuse._spec import Activation, Routing

_TINY = torch.finfo(torch.float32).tiny


@contextmanager
def tracked(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """The tensors as the leaves of a graph of their own, within a backward pass."""
    with torch.enable_grad():
        yield [tensor.detach().requires_grad_() for tensor in tensors]


def routing_weights(routing: Routing, logits: Tensor, ids: Tensor) -> Tensor:
    """The weights of the recorded `ids`, before `expert_scale`. An id of -1 is a skipped slot."""
    chosen = ids.clamp_min(0).long()
    if routing.score == "softmax":
        scores = logits.softmax(1).gather(1, chosen)
    elif routing.score == "sigmoid":
        scores = logits.gather(1, chosen).sigmoid()
    else:
        # The root has no finite slope at 0.
        scores = functional.softplus(logits.gather(1, chosen)).clamp_min(_TINY).sqrt()
    scores = scores.masked_fill(ids < 0, 0)
    if routing.normalize:
        total = scores.sum(1, keepdim=True)
        if routing.norm_min or routing.norm_eps:
            total = total.clamp_min(routing.norm_min) + routing.norm_eps
        scores = scores / total.masked_fill(total < _TINY, 1)
    return scores if routing.scale == 1 else scores * routing.scale


def is_softmax_of_chosen(routing: Routing) -> bool:
    """Then the weights alone give the logits' gradient, and the router need not run again."""
    is_plain_norm = routing.normalize and not (routing.norm_min or routing.norm_eps)
    return routing.score == "softmax" and is_plain_norm and routing.scale != 0


def through_softmax(routing: Routing, ids: Tensor, weights: Tensor, dweights: Tensor) -> Tensor:
    """The gradient of all logits. A skipped slot has a weight of 0, and so adds nothing."""
    zeros = weights.new_zeros((ids.shape[0], routing.num_experts))
    if routing.top_k == 1:
        # The one weight is a constant, and the terms below would leave its rounding error.
        return zeros
    terms = weights * dweights
    chosen = terms.addcmul(weights, terms.sum(1, keepdim=True), value=-1 / routing.scale)
    return zeros.scatter_add_(1, ids.clamp_min(0).long(), chosen)


def activate(activation: Activation, *parts: Tensor) -> Tensor:
    """`parts` are gate and up, or up alone."""
    if activation.name == "relu2":
        return parts[0].relu().square()
    gate, up = parts
    if activation.name == "geglu":
        return functional.gelu(gate) * up
    if activation.name == "geglu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    if activation.name == "situ":
        return _cap(gate, activation.gate_cap) * gate.sigmoid() * _cap(up, activation.up_cap)
    return _swiglu(activation, gate, up)


def _cap(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else cap * (values / cap).tanh()


def _swiglu(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    alpha, clamp = activation.alpha, activation.clamp
    if clamp is not None:
        up = up.clamp(-clamp, clamp)
        if not activation.clamp_after:
            gate = gate.clamp_max(clamp)
    swish = functional.silu(gate) if alpha == 1 else gate * (alpha * gate).sigmoid()
    if clamp is not None and activation.clamp_after:
        swish = swish.clamp_max(clamp)
    return swish * (up + activation.up_bias if activation.up_bias else up)
