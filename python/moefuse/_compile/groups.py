"""What a rewritten FX graph calls in place of a group's nodes."""

from functools import partial
from typing import Any

import torch

from moefuse import _mps
from moefuse._layer import route_as
from moefuse._native import native
from moefuse._spec import Activation, Routing, by_name
from moefuse._torch import ExpertsOptions, describe, output

# Where the operator's names differ from the planner's.
_NAMES = {"gate": "gate_up", "gate_bias": "gate_up_bias"}
_MATRICES = ("gate_up", "gate", "up", "down")


class FusedGroup(torch.nn.Module):
    """Takes the shape of each output, then the inputs in the order of the plan."""

    def __init__(self, group: dict[str, Any], dtypes: list[torch.dtype]) -> None:
        super().__init__()
        self._pattern: str = group["pattern"]
        # Only their first axis may be T. The planner's value for it is that of the trace.
        self._shapes = {role: shape for role, (_, shape) in group["inputs"].items()}
        self._dtypes = dtypes
        self._activation = Activation(**group["activation"])
        if self._pattern in ("routing", "layer"):
            self._routing = Routing(**group["routing"])
        if self._pattern in ("experts", "layer"):
            options = ExpertsOptions(self._activation, interleaved=group.get("interleaved", False))
            self._spec = describe(self._routing if self._pattern == "layer" else None, options)
        if self._pattern == "activation":
            self._activate_rows = native.make_activate(*by_name(self._activation))

    def forward(self, shapes: list[list[int]], *inputs: torch.Tensor) -> list[torch.Tensor]:
        operands = dict(zip(self._shapes, (tensor.detach() for tensor in inputs), strict=True))
        if 0 in shapes[0]:
            empty = [inputs[0].new_empty(shape) for shape in shapes]
            return [out.to(dtype) for out, dtype in zip(empty, self._dtypes, strict=True)]
        if self._pattern == "routing":
            results = self._route(operands)
        elif self._pattern in ("experts", "layer"):
            results = (self._run_experts(operands),)
        else:
            results = (inputs[0].new_empty(shapes[0], dtype=self._dtypes[0]),)
            getattr(self, f"_{self._pattern}_into")(results[0], operands)
        return [
            result.to(dtype).view(shape)
            for result, dtype, shape in zip(results, self._dtypes, shapes, strict=True)
        ]

    def _as_planned(self, operands: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        shaped = {}
        for role, tensor in operands.items():
            if role == "selection_bias":
                tensor = tensor.float()
            is_transposed = role in _MATRICES and tensor.dim() == 3 and tensor.stride(1) == 1
            shaped[role] = tensor if is_transposed else _rows(tensor, -1, *self._shapes[role][1:])
        return shaped

    def _route(self, operands: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        # PyTorch's ids are int64, and a cast would cost as much as the routing.
        id_dtype = "int32" if _mps.holds(operands["logits"]) else "int64"
        return route_as(id_dtype, routing=self._routing, **self._as_planned(operands))

    def _activation_into(self, out: torch.Tensor, operands: dict[str, torch.Tensor]) -> None:
        tensors = operands["gate"], operands["up"], out
        width = out.shape[-1] if out.dim() else 1
        activate = partial(_mps.activate, self._activation)
        rows = (_rows(tensor, -1, width) for tensor in tensors)
        (activate if _mps.holds(out) else self._activate_rows)(*rows)

    def _reduce_into(self, out: torch.Tensor, operands: dict[str, torch.Tensor]) -> None:
        rows = out.view(-1, self._shapes["values"][-1])
        weights = _rows(operands["weights"], len(rows), -1)
        reduce = _mps.reduce if _mps.holds(out) else native.reduce
        reduce(_rows(operands["values"], *weights.shape, rows.shape[1]), weights, rows)

    def _run_experts(self, operands: dict[str, torch.Tensor]) -> torch.Tensor:
        tensors = {_NAMES.get(role, role): t for role, t in self._as_planned(operands).items()}
        if "ids" in tensors:
            # PyTorch counts a negative index from the end, where the library would skip it.
            ids = tensors["ids"]
            tensors["ids"] = torch.where(ids < 0, ids + len(tensors["down"]), ids)
        return output(self._spec, tensors.pop("x"), tensors)


def _rows(tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    """A copy is needed only where a kernel has chosen other strides than the trace foresaw."""
    rows = tensor.reshape(shape)
    return rows if rows.stride(-1) == 1 else rows.contiguous()
