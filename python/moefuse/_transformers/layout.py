"""Where a Transformers block keeps the operator's tensors. Names are inside the block."""

import json
from dataclasses import astuple, dataclass, replace
from operator import attrgetter
from typing import Any

import torch

from moefuse._native import native
from moefuse._spec import Activation, Routing
from moefuse._torch import ExpertsOptions
from moefuse._torch.spec import SHARED


@dataclass(frozen=True)
class Bank:
    """A block's routed experts, or its shared one. An empty name is a part that it lacks."""

    activation: Activation
    # Without `up`, this holds all of the first projection.
    gate: str
    down: str
    up: str = ""
    gate_bias: str = ""
    down_bias: str = ""
    transposed: bool = False
    interleaved: bool = False
    weight_on_input: bool = False
    identity_experts: int = 0

    def operands(self, module: Any = None, prefix: str = "") -> dict[str, str]:
        """The operator's name for each tensor. Only `module` can tell whether there are scales."""
        names = {self.gate: "gate_up", self.up: "up", self.down: "down"}
        if module is not None and self._dtype(module).itemsize == 1:
            names |= {f"{name}_scale_inv": f"{names[name]}_scale" for name in names if name}
        names |= {self.gate_bias: "gate_up_bias", self.down_bias: "down_bias"}
        return {name: prefix + operand for name, operand in names.items() if name}

    def options(self, module: Any) -> ExpertsOptions:
        dtype = self._dtype(module)
        return ExpertsOptions(
            self.activation,
            format="mxfp4" if dtype == torch.int8 else None,
            interleaved=self.interleaved,
            weight_on_input=self.weight_on_input,
            identity_experts=self.identity_experts,
            transposed=self.transposed and dtype.itemsize > 1,
        )

    def _dtype(self, module: Any) -> torch.dtype:
        return tensor_at(module, self.down).dtype


@dataclass(frozen=True)
class Latent:
    """The children that stay in PyTorch, around experts with a width of their own."""

    down: str
    norm: str
    up: str
    shared: str

    def before(self, block: Any, x: torch.Tensor) -> Any:
        return getattr(block, self.down)(x)

    def after(self, block: Any, x: torch.Tensor, routed: torch.Tensor) -> Any:
        if hasattr(block, self.norm):
            routed = getattr(block, self.norm)(routed)
        y = getattr(block, self.up)(routed)
        return y + getattr(block, self.shared)(x) if self.shared else y


@dataclass(frozen=True)
class Layout:
    """A whole block, from the library's table of families."""

    routing: Routing
    experts: Bank
    shared: Bank | None
    router: str
    logit_bias: str
    selection_bias: str
    table: str
    shared_gate: str
    latent: Latent | None

    @classmethod
    def of(cls, config: Any, layer: int | None) -> "Layout":
        def bank(fields: dict[str, Any]) -> Bank:
            return Bank(Activation(**fields.pop("activation")), **fields)

        parts = json.loads(native.describe_block(config.to_json_string(use_diff=False), layer))
        parts["routing"] = Routing(**parts["routing"])
        parts["experts"] = bank(parts["experts"])
        parts["shared"] = parts["shared"] and bank(parts["shared"])
        parts["latent"] = parts["latent"] and Latent(**parts["latent"])
        return cls(**parts)

    @property
    def router_module(self) -> str:
        return self.router.partition(".")[0]

    @property
    def router_argument(self) -> str:
        """The operand that the block hands to its router after the hidden states, if any."""
        if self.table:
            return "token_ids"
        return "selection_bias" if self.selection_bias and "." not in self.selection_bias else ""

    @property
    def left_to_pytorch(self) -> tuple[str, ...]:
        return astuple(self.latent) if self.latent else ()

    def operands(self, block: Any = None) -> dict[str, str]:
        """As `Bank.operands`."""
        names = {
            self.router: "router_weight",
            self.logit_bias: "logit_bias",
            self.selection_bias: "selection_bias",
            self.table: "expert_table",
            self.shared_gate: "shared_gate",
        }
        names.pop("", None)
        shared = self.shared.operands(block, SHARED) if self.shared else {}
        return names | self.experts.operands(block) | shared

    def sized_for(self, block: Any) -> "Layout":
        """Experts may have been pruned, and `top_k` changed, since the config was written."""
        top_k = getattr(getattr(block, self.router_module), "top_k", self.routing.top_k)
        num_experts = len(tensor_at(block, self.router))
        return replace(self, routing=replace(self.routing, num_experts=num_experts, top_k=top_k))


def tensor_at(module: Any, name: str) -> torch.Tensor:
    try:
        tensor = attrgetter(name)(module)
    except AttributeError:
        tensor = None
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"the tensor {name} is missing")
    return tensor


def inside(child: str, operands: dict[str, str]) -> dict[str, str]:
    """Those that a child holds, by their names in it."""
    prefix = f"{child}."
    return {name[len(prefix) :]: to for name, to in operands.items() if name.startswith(prefix)}
