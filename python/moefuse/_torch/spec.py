"""All that the operator takes beside tensors, as text, which any graph can hold and save."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any

from torch import Tensor

from moefuse._spec import Activation, Routing

# The tensors go by the names of the arguments of `Experts`, of `Layer`, and of their calls.
PROJECTIONS = ("gate_up", "up", "down")
# The axes of each of a projection's tensors. Gate and up may add one to their global scales.
_AXES = {"": 3, "_scale": 3, "_bias": 2, "_zero_point": 3, "_global_scale": 1}
OF_EXPERTS = {name + part: axes for name in PROJECTIONS for part, axes in _AXES.items()}
OF_ROUTER = ("router_weight", "selection_bias", "logit_bias", "expert_scale", "expert_table")
OF_CALL = ("logits", "router_input", "token_ids", "bias_rows", "replay", "skip", "ids", "weights")
SHARED = "shared."


@dataclass(frozen=True)
class ExpertsOptions:
    """The arguments of `Experts` that are no tensors.

    With `transposed`, unquantised matrices come as [E, H, 2I] and [E, I, H].
    """

    activation: Activation = field(default_factory=Activation)
    format: Any = None
    precise: bool = False
    interleaved: bool = False
    weight_on_input: bool = False
    identity_experts: int = 0
    output_scale: float = 1.0
    transposed: bool = False
    activations: str | None = None


@dataclass(frozen=True)
class Spec:
    routing: Routing | None
    experts: ExpertsOptions
    shared: ExpertsOptions | None


def describe(
    routing: Routing | None, experts: ExpertsOptions, shared: ExpertsOptions | None = None
) -> str:
    """The operator's `spec`. Calls that bring their own ids and weights need no routing."""
    return json.dumps(asdict(Spec(routing, experts, shared)), separators=(",", ":"))


@lru_cache(maxsize=1024)
def parse(text: str) -> Spec:
    def options(fields: dict[str, Any]) -> ExpertsOptions:
        return ExpertsOptions(Activation(**fields.pop("activation")), **fields)

    try:
        parts = json.loads(text)
        return Spec(
            parts["routing"] and Routing(**parts["routing"]),
            options(parts["experts"]),
            parts["shared"] and options(parts["shared"]),
        )
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"spec: expected one that this release wrote, got {text!r}") from error


def check_names(spec: Spec, names: list[str]) -> None:
    """Refuses a tensor that the call would not read, and one that it lacks."""
    has_choice = "ids" in names or "weights" in names
    # `route` needs none.
    has_experts = has_choice or "gate_up" in names or "down" in names
    needed = ["gate_up", "down"] * has_experts + ["ids", "weights"] * has_choice
    known = [*OF_EXPERTS, "expert_map"] * has_experts + ["skip"]
    if has_choice:
        known += ["ids", "weights"]
    elif spec.routing is None:
        raise ValueError("ids: expected ids and weights, as the spec has no routing, got none")
    else:
        known += [*OF_ROUTER, *OF_CALL]
    if spec.shared is not None and has_experts:
        needed += [SHARED + "gate_up", SHARED + "down"]
        known += ["shared_gate", *(SHARED + name for name in OF_EXPERTS)]
    for name in names:
        if name not in known or names.count(name) > 1:
            raise ValueError(f"{name}: expected only tensors that this call reads, each once")
    for name in needed:
        if name not in names:
            raise ValueError(f"{name}: expected a tensor, got none")


def as_stacks(
    tensors: Mapping[str, Tensor], options: ExpertsOptions, prefix: str = ""
) -> dict[str, Tensor]:
    """One set of experts' tensors, as views in the shapes that `Experts` takes.

    A lone expert may lack its first axis, as the weights of `torch.nn.Linear` do.
    """
    stacks = {}
    for name, axes in OF_EXPERTS.items():
        tensor = tensors.get(prefix + name)
        if tensor is not None:
            tensor = tensor[(None,) * (axes - tensor.dim())]
            stacks[name] = tensor.mT if options.transposed and name in PROJECTIONS else tensor
    return stacks
