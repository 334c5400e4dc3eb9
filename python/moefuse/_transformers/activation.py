"""Finds the activation of experts whose family is not in the library's table."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import torch

from moefuse._layer import Experts
from moefuse._spec import Activation

# A width that the experts of every back end can have.
_WIDTH = 32


def activation_of(module: Any) -> Activation:
    """The closest candidate to the module's own function, if that is within rounding."""
    # A new thread is outside the caller's autocast, default device and tracing.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_find, module).result()


def _candidates(module: Any) -> list[Activation]:
    """Families agree on no names for their constants, nor on where a clamp goes."""
    if not module.has_gate:
        return [Activation("relu2")]

    def numbers(*names: str) -> set[float]:
        values = [getattr(module, name, None) for name in names]
        return {float(v) for v in values if isinstance(v, int | float) and 0 < v < float("inf")}

    alphas = numbers("alpha", "swiglu_alpha") | {1.0}
    clamps = [(None, False), *product(numbers("limit", "swiglu_limit"), (False, True))]
    swiglus = [
        Activation("swiglu", alpha, up_bias, *clamp)
        for alpha, up_bias, clamp in product(alphas, (0.0, 1.0), clamps)
    ]
    return [*swiglus, Activation("geglu_tanh"), Activation("geglu")]


def _find(module: Any) -> Activation:
    rows = 2 * _WIDTH if module.has_gate else _WIDTH
    generator = torch.Generator().manual_seed(0)
    identity = torch.eye(rows, dtype=torch.float32)[None]
    x = torch.randn(32, rows, generator=generator, dtype=torch.float32)
    x *= torch.logspace(-1, 3, len(x))[:, None]
    try:
        with torch.no_grad():
            expected = module._apply_gate(x) if module.has_gate else module.act_fn(x)
    except RuntimeError as error:
        raise ValueError(f"activation: it does not run by itself: {error}") from error
    ids = x.new_zeros((len(x), 1), dtype=torch.int32)

    def error_of(activation: Activation) -> float:
        # With these weights, experts are their activation and nothing else.
        interleaved = module.has_gate and not module.is_concatenated
        experts = Experts(identity, identity[..., :_WIDTH], activation, interleaved=interleaved)
        actual = experts(x, ids, x.new_ones(ids.shape))[:, :_WIDTH]
        return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())

    closest = min(_candidates(module), key=error_of)
    if not error_of(closest) < 1e-4:
        name = getattr(module, "act_fn", f"that of {type(module).__name__}")
        raise ValueError(f"activation: expected SwiGLU, GeGLU or ungated squared ReLU, got {name}")
    return closest
