"""What a Transformers module computes. A plan holds no tensors, so it outlives `Module.to`."""

import json
from collections.abc import Callable
from dataclasses import astuple, dataclass
from itertools import product
from typing import Any

import torch

from moefuse._layer import Experts, Layer
from moefuse._native import native
from moefuse._spec import Activation, Routing
from moefuse._weights import Bank, Weights

# The narrowest that experts can be.
_WIDTH = 32


@dataclass(frozen=True)
class Latent:
    """The children that stay in PyTorch, around experts with a width of their own."""

    down: str
    norm: str
    up: str
    shared: str

    def around(self, block: Any, x: torch.Tensor, routed: Callable[..., Any]) -> Any:
        """The block's output, or None if `routed` gives that."""
        y = routed(getattr(block, self.down)(x), [x])
        if y is None:
            return None
        if hasattr(block, self.norm):
            y = getattr(block, self.norm)(y)
        y = getattr(block, self.up)(y)
        return y + getattr(block, self.shared)(x) if self.shared else y


@dataclass(frozen=True)
class BlockPlan:
    """A whole block, from the library's table of families. Names are inside the block."""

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
    def of(cls, config: Any, layer: int | None) -> "BlockPlan":
        def bank(fields: dict[str, Any]) -> Bank:
            return Bank(Activation(**fields.pop("activation")), **fields)

        plan = json.loads(native.describe_block(config.to_json_string(use_diff=False), layer))
        plan["routing"] = Routing(**plan["routing"])
        plan["experts"] = bank(plan["experts"])
        plan["shared"] = plan["shared"] and bank(plan["shared"])
        plan["latent"] = plan["latent"] and Latent(**plan["latent"])
        return cls(**plan)

    @property
    def router_module(self) -> str:
        return self.router.partition(".")[0]

    @property
    def extras(self) -> tuple[str, ...]:
        """What the layer takes beside its input."""
        return ("router_input",) if self.latent else ("token_ids",) if self.table else ()

    def router_arguments(self, block: Any, token_ids: Any) -> list[torch.Tensor]:
        """What the block's router takes after the hidden states."""
        if self.table:
            return [token_ids]
        # A bias that belongs to the block, and not to a module inside it, is handed over.
        is_blocks_own = self.selection_bias and "." not in self.selection_bias
        return [getattr(block, self.selection_bias)] if is_blocks_own else []

    def output(self, block: Any, x: Any, token_ids: Any, routed: Callable[..., Any]) -> Any:
        """`routed` runs the layer on its input and a list of the `extras`."""
        if self.latent:
            return self.latent.around(block, x, routed)
        return routed(x, [token_ids.reshape(-1)] if self.table else [])

    def build(self, weights: Weights) -> Layer:
        if self.latent:
            weights.leave(*astuple(self.latent))
        bias = weights.take_any(self.selection_bias)
        return Layer(
            weights.take(self.router),
            self.routing,
            weights.experts(self.experts),
            selection_bias=None if bias is None else weights.widened(bias).view(-1),
            logit_bias=weights.take_any(self.logit_bias),
            shared=weights.experts(self.shared) if self.shared else None,
            shared_gate=weights.take_any(self.shared_gate),
            expert_table=weights.take_any(self.table),
        )


@dataclass(frozen=True)
class ExpertsPlan:
    """The routed experts alone, from the attributes that Transformers gives them in any family."""

    experts: Bank

    @classmethod
    def of(cls, module: Any) -> "ExpertsPlan":
        if not hasattr(module, "is_concatenated"):
            raise ValueError(f"{type(module).__name__} does not say how its weights are stored")
        # Accelerate lends such weights for one call, and borrowing them would keep them all.
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise ValueError("expected experts that stay in memory, got ones that are offloaded")
        gate = "gate_up_proj" if module.has_gate else "up_proj"
        return cls(
            Bank(
                _find_activation(module),
                gate,
                "down_proj",
                gate_bias=f"{gate}_bias" if module.has_bias else "",
                down_bias="down_proj_bias" if module.has_bias else "",
                transposed=module.is_transposed,
                interleaved=module.has_gate and not module.is_concatenated,
            )
        )

    def build(self, weights: Weights) -> Experts:
        return weights.experts(self.experts)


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


def _find_activation(module: Any) -> Activation:
    """The closest candidate to the module's own function, if that is within rounding."""
    rows = 2 * _WIDTH if module.has_gate else _WIDTH
    generator = torch.Generator().manual_seed(0)
    identity = torch.eye(rows, dtype=torch.float32, device="cpu")[None]
    x = torch.randn(32, rows, generator=generator, dtype=torch.float32, device="cpu")
    x *= torch.logspace(-1, 3, len(x), device="cpu")[:, None]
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
