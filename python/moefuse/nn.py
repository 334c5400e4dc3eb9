"""A layer as a PyTorch module, with parameters and gradients."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
import tvm_ffi
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from moefuse._frameworks import framework_of
from moefuse._layer import Layer
from moefuse._native import native
from moefuse._tensors import borrow
from moefuse._torch import ExpertsOptions, describe, moe, output
from moefuse._torch.spec import OF_EXPERTS, OF_ROUTER, SHARED, parse
from moefuse._torch.weights import is_frozen

__all__ = ["MoE"]

_OF_LAYER = (*OF_ROUTER, "shared_gate")
_OF_EXPERTS = (*OF_EXPERTS, "expert_map")
# The operator's name for each attribute.
_NAMES = {
    name.replace(".", "_"): name
    for name in (*_OF_LAYER, *_OF_EXPERTS, *(SHARED + name for name in OF_EXPERTS))
}
# A call's inputs with a row for each token, and those with an entry.
_ROWS = ("logits", "router_input", "replay")
_ENTRIES = ("token_ids", "bias_rows", "skip")


class MoE(torch.nn.Module):
    """`layer` with a parameter for each of its tensors, which shares that tensor's memory.

    Parameters have the names of the arguments of `Layer` and `Experts`, and the shared expert's
    start with `shared_`. Unquantised ones require grad. Each call reads the tensors that the module
    has then, and gives the bits that a `Layer` made of them would.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        if not isinstance(layer, Layer):
            raise ValueError(f"layer: expected a moefuse.Layer, got {type(layer).__name__}")
        if layer._has_group:
            raise ValueError("layer: expected one that holds all its experts, got one with a group")
        arguments = layer._arguments
        stored = {name: arguments.get(name) for name in _OF_LAYER}
        options = []
        for prefix, experts in (("", arguments["experts"]), (SHARED, arguments["shared"])):
            if experts is not None:
                given = experts._arguments
                stored |= {prefix + name: given.get(name) for name in _OF_EXPERTS}
                names = {field.name for field in fields(ExpertsOptions)} & given.keys()
                options.append(ExpertsOptions(**{name: given[name] for name in names}))
        tensors = {name: _shared_with(name, t) for name, t in stored.items() if t is not None}

        self._has_own_input = arguments["router_has_own_input"]
        self._spec = describe(arguments["routing"], *options)
        # The attribute of each tensor that the module has, by the operator's name for it.
        self._attributes: dict[str, str] = {}
        quantised = [name for name in tensors if name not in OF_ROUTER and is_frozen(name, tensors)]
        self._quantised = [name.replace(".", "_") for name in quantised]
        for name, tensor in tensors.items():
            is_trained = tensor.is_floating_point() and name not in quantised
            setattr(self, name.replace(".", "_"), torch.nn.Parameter(tensor, is_trained))

    def __setattr__(self, attribute: str, value: Any) -> None:
        """A bias, say, may be added later, or taken away with None."""
        super().__setattr__(attribute, value)
        if attribute in _NAMES and value is None:
            self._attributes.pop(_NAMES[attribute], None)
        elif attribute in _NAMES:
            self._attributes[_NAMES[attribute]] = attribute

    def forward(
        self,
        x: Tensor,
        *,
        logits: Tensor | None = None,
        router_input: Tensor | None = None,
        token_ids: Tensor | None = None,
        bias_rows: Tensor | None = None,
        replay: Tensor | None = None,
        skip: Tensor | None = None,
        record: tuple[Tensor, Tensor] | None = None,
        counts: Tensor | None = None,
        return_routing: bool = False,
    ) -> Any:
        """The keywords are those of a `Layer`'s call, and `x` may have any leading axes.

        With `return_routing`, the result is `(y, ids, weights)`, and `weights` has a gradient too.
        """
        if x.dim() == 0:
            raise ValueError("x: expected shape [..., H], got []")
        leading = x.shape[:-1]
        tensors = {name: getattr(self, attribute) for name, attribute in self._attributes.items()}
        inputs = logits, router_input, replay, token_ids, bias_rows, skip
        for name, tensor in zip((*_ROWS, *_ENTRIES), inputs, strict=True):
            if tensor is not None:
                tensors[name] = _by_token(name, tensor, leading)
        if self._has_own_input and router_input is None:
            raise ValueError("router_input: expected one, as this router does not read x, got none")
        tokens = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        if record is None and counts is None and not return_routing:
            y = output(self._spec, tokens, tensors)
            return y if x.dim() == 2 else y.view(x.shape)

        result = moe(self._spec, tokens, tensors, counts is not None)
        if counts is not None and result.counts is not None:
            _require_like("counts", counts, result.counts, (torch.int64,)).add_(result.counts)
        ids, weights = (part.view(*leading, part.shape[1]) for part in (result.ids, result.weights))
        if record is not None:
            _require_like("record.ids", record[0], ids, (torch.int32, torch.int64)).copy_(ids)
            _require_like("record.weights", record[1], weights, (torch.float32,))
            record[1].copy_(weights.detach())
        y = result.y.view(x.shape)
        return (y, ids, weights) if return_routing else y

    def extra_repr(self) -> str:
        return str(parse(self._spec).routing)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        """`Module.to(dtype)` would cast FP8 codes and their scales too. They only change device."""
        quantised = {id(getattr(self, name)) for name in self._quantised}

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_cast = id(tensor) in quantised and result.dtype != tensor.dtype
            return tensor.to(result.device) if is_cast else result

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self


def _shared_with(name: str, tensor: Any) -> Tensor:
    if isinstance(tensor, Tensor):
        return tensor.detach()
    view: Any = borrow(name, tensor)
    # The oldest releases of PyTorch import no 8-bit floats, so those cross as bytes.
    if str(view.dtype).startswith("float8"):
        shared = from_dlpack(native.reinterpret(view, "uint8")).view(getattr(torch, view.dtype))
    else:
        shared = from_dlpack(view)
    # An optimiser would write to it. What `from_pretrained` has loaded is the library's own.
    is_writable = isinstance(tensor, tvm_ffi.Tensor) or framework_of(tensor, name).can_write(tensor)
    return shared if is_writable else shared.clone()


def _by_token(name: str, tensor: Tensor, leading: torch.Size) -> Tensor:
    """With the leading axes as one."""
    if tensor.dim() != len(leading) + (name in _ROWS) or tensor.shape[: len(leading)] != leading:
        raise ValueError(
            f"{name}: expected the leading axes of x, {list(leading)}, got {list(tensor.shape)}"
        )
    return tensor.flatten(0, len(leading) - 1) if leading else tensor[None]


def _require_like(name: str, out: Tensor, value: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if out.shape != value.shape or out.dtype not in dtypes:
        raise ValueError(
            f"{name}: expected {' or '.join(map(str, dtypes))} of shape {list(value.shape)}, "
            f"got {out.dtype} of shape {list(out.shape)}"
        )
    return out
