"""The `forward` of patched experts, and what `experts_implementation="moefuse"` calls."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moefuse._torch import describe, private
from moefuse._transformers.activation import activation_of
from moefuse._transformers.bare import bare
from moefuse._transformers.classes import Fused, own_class, warn_of_handing_back
from moefuse._transformers.direct import output
from moefuse._transformers.layout import Bank
from moefuse._transformers.reader import Reader
from moefuse._transformers.tapes import Recordings


@dataclass(frozen=True)
class ExpertsPlan:
    reader: Reader
    spec: str
    has_identity_experts: bool = False
    # Triton's MXFP4 layout is gone once the experts are patched.
    can_hand_back: bool = True

    @classmethod
    def of(cls, module: Any, bank: Bank) -> "ExpertsPlan":
        """`module` is bare."""
        return cls(Reader.of(module, bank.operands(module)), describe(None, bank.options(module)))

    def run(self, x: Tensor, tensors: dict[str, Tensor], ids: Tensor, weights: Tensor) -> Tensor:
        if self.has_identity_experts:
            drop_unread_matrices(tensors)
        return output(self.spec, x, {**tensors, "ids": ids, "weights": weights})


class FusedExperts(Fused):
    moefuse: ExpertsPlan

    def forward(self, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        plan = self.moefuse
        tensors: dict[str, Tensor] = {}
        reason = plan.reader.read(self, tensors)
        given = _by_position(self, hidden_states, others, named) if named else others
        if self.moefuse_recordings is not None:
            self.moefuse_recordings.append(given[0])
        if not reason and torch.compiler.is_compiling() and not takes_experts(tensors["down"]):
            reason = "a graph would meet the library's refusal only when it runs"
        if not reason:
            try:
                if not given:
                    return _run_for_every_expert(plan, hidden_states, tensors)
                return plan.run(hidden_states, tensors, *given)
            except ValueError as error:
                reason = str(error)
        if not plan.can_hand_back:
            raise ValueError(f"experts that have left Triton's MXFP4 layout cannot run: {reason}")
        warn_of_handing_back(self, reason)
        if uses_experts_implementation(self):
            return _eager_forward(self)(self, hidden_states, *others, **named)
        return super().forward(hidden_states, *others, **named)


def bank_of(module: Any) -> Bank:
    """From the attributes that Transformers gives the experts of any family."""
    if not hasattr(module, "is_concatenated"):
        raise ValueError(f"{type(module).__name__} does not say how its weights are stored")
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError("expected experts that end with their down projection, got a norm there")
    gate = "gate_up_proj" if module.has_gate else "up_proj"
    return Bank(
        activation_of(module),
        gate,
        "down_proj",
        gate_bias=f"{gate}_bias" if module.has_bias else "",
        down_bias="down_proj_bias" if module.has_bias else "",
        transposed=module.is_transposed,
        interleaved=module.has_gate and not module.is_concatenated,
    )


def takes_experts(matrix: Tensor) -> bool:
    """False for what `Module.to` can make of them that the library refuses."""
    if matrix.dtype == torch.float32 and matrix.is_cuda:
        return torch.is_autocast_enabled("cuda")
    return matrix.dtype != torch.float64 and (matrix.is_cuda or matrix.is_cpu)


def drop_unread_matrices(tensors: dict[str, Tensor]) -> None:
    """Some releases of Transformers give identity experts gate and up matrices."""
    if tensors["gate_up"].shape[0] != tensors["down"].shape[0]:
        tensors["gate_up"] = tensors["gate_up"][: tensors["down"].shape[0]]


def uses_experts_implementation(module: Any) -> bool:
    config = module.__dict__.get("config") if "is_concatenated" in module.__dict__ else None
    return getattr(config, "_experts_implementation", None) == "moefuse"


def experts_implementation(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    """Here the user has asked for moefuse by name, so what the library refuses is an error."""
    if (recordings := getattr(module, Recordings.attribute, None)) is not None:
        recordings.append(ids)
    tensors: dict[str, Tensor] = {}
    plan = getattr(module, "moefuse", None)
    if plan is None or plan.reader.read(module, tensors):
        if torch.compiler.is_compiling():
            spec, options, operands = _constants_of_plan(id(module))
            plan = ExpertsPlan(Reader(type(module), type(module), options, operands, (), ()), spec)
        else:
            plan = module.moefuse = _plan_for(module)
        if reason := plan.reader.read(module, tensors):
            warn_of_handing_back(module, reason)
            return _eager_forward(module)(module, x, ids, weights)
    return plan.run(x, tensors, ids, weights)


def _plan_for(module: Any) -> ExpertsPlan:
    with torch.no_grad():
        plain = bare(module, ["down_proj"], with_values=False)
    return ExpertsPlan.of(plain, bank_of(plain))


@torch.compiler.assume_constant_result
def _constants_of_plan(module_id: int) -> tuple[str, Any, Any]:
    """For a module whose first call is traced. Dynamo can take back nothing but constants."""
    plan = _plan_for(private.object_with_id(module_id))
    options = tuple(option for option in plan.reader.options if not callable(option[1]))
    return plan.spec, options, plan.reader.operands


def _eager_forward(module: Any) -> Any:
    return inspect.unwrap(own_class(module).forward)


def _by_position(module: Any, x: Tensor, others: Any, named: dict[str, Any]) -> tuple[Any, ...]:
    """Families have their own names for the ids and the weights."""
    return inspect.signature(own_class(module).forward).bind(module, x, *others, **named).args[2:]


def _run_for_every_expert(plan: ExpertsPlan, rows: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    """Llama-4 gives each expert a copy of all tokens, with zeros for those it is not to run."""
    x = rows.reshape(-1, rows.shape[-1])
    experts = torch.arange(tensors["down"].shape[0], device=x.device)
    ids = experts[:, None].expand(-1, x.shape[0] // experts.shape[0]).reshape(-1, 1)
    ids = torch.where((x != 0).any(1, keepdim=True), ids, -1)
    return plan.run(x, tensors, ids, x.new_ones(ids.shape))
