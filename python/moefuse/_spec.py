"""What a layer computes, apart from its weights. The C++ library checks the values."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from types import EllipsisType
from typing import Any, Literal

from moefuse._native import native


def by_name(spec: Any) -> tuple[Any, ...]:
    """A spec as the library reads it: how many fields there are, then each name and value."""

    def flatten(fields: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in (fields if isinstance(fields, dict) else vars(fields)).items():
            if isinstance(value, Fields | Routing | Activation):
                yield from flatten(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    pairs = list(flatten(spec, ""))
    return (len(pairs), *chain.from_iterable(pairs))


class Fields(dict[str, Any]):
    """Those of experts or of a layer."""


@dataclass(frozen=True)
class Routing:
    """How logits become expert ids and weights.

    With `normalize`, the chosen scores are divided by `max(sum, norm_min) + norm_eps`. They are
    then multiplied by `scale`. With groups, experts are chosen from the `top_groups` groups that
    have the largest sum of their `group_top` best keys.
    """

    num_experts: int
    top_k: int
    score: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    normalize: bool = False
    norm_min: float = 0.0
    norm_eps: float = 0.0
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    group_top: int = 2

    def __post_init__(self) -> None:
        native.check_routing(*by_name(self))


@dataclass(frozen=True, init=False)
class Activation:
    """`g * sigmoid(alpha * g) * (u + up_bias)`, for `g = min(gate, clamp)` and a clipped `u`.

    Arguments that are left out follow the name: `alpha=1.0, up_bias=0.0, clamp=None` for "swiglu",
    and `alpha=1.702, up_bias=1.0, clamp=7.0` for "swigluoai". With `clamp_after`, the upper bound
    applies to `gate * sigmoid(alpha * gate)` in place of `gate`.

    The other names take none of those. "geglu" and "geglu_tanh" are `gelu(gate) * up`, and "relu2"
    is `max(up, 0) ** 2` without a gate. "situ" is `cap(gate) * sigmoid(gate) * cap(up)`, where
    `cap(v) = c * tanh(v / c)` for `gate_cap=4.0` and `up_cap=25.0`.
    """

    name: str
    alpha: float
    up_bias: float
    clamp: float | None
    clamp_after: bool
    gate_cap: float | None
    up_cap: float | None

    def __init__(
        self,
        name: str = "swiglu",
        alpha: float | EllipsisType = ...,
        up_bias: float | EllipsisType = ...,
        clamp: float | EllipsisType | None = ...,
        clamp_after: bool | EllipsisType = ...,
        *,
        gate_cap: float | EllipsisType | None = ...,
        up_cap: float | EllipsisType | None = ...,
    ) -> None:
        defaults = json.loads(native.activation_defaults(name))
        given = {"alpha": alpha, "up_bias": up_bias, "clamp": clamp, "clamp_after": clamp_after}
        given |= {"gate_cap": gate_cap, "up_cap": up_cap}
        object.__setattr__(self, "name", name)
        for field, value in given.items():
            object.__setattr__(self, field, defaults[field] if value is ... else value)
        native.check_activation(*by_name(self))
