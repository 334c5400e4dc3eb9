"""What the operator runs on real tensors: the library's own layer, made for their addresses.

Making a layer costs far more than calling it, so layers are kept. A kept layer is found by all that
it was made from, and owns none of it. It is therefore never stale, and keeps no weights alive.
"""

import threading
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from moefuse import _layer
from moefuse._layer import Experts, Layer
from moefuse._torch.spec import (
    OF_CALL,
    OF_ROUTER,
    PROJECTIONS,
    SHARED,
    ExpertsOptions,
    as_stacks,
    check_names,
    parse,
)

# Several times the layers of the deepest models. Weights that are computed for each call, as by an
# adapter, come back to a few addresses.
_MAX_LAYERS = 1024
_layers: dict[tuple[Any, ...], Any] = {}
_lock = threading.Lock()

_MATRICES = {prefix + name for prefix in ("", SHARED) for name in PROJECTIONS}

Outputs = tuple[Tensor, Tensor, Tensor, Tensor]


class Form:
    """What follows from a call's constants alone."""

    def __init__(self, names: str, spec: str) -> None:
        self.names = names.split()
        self.spec = parse(spec)
        check_names(self.spec, self.names)
        places = list(enumerate(self.names))
        self.inputs = [(place, name) for place, name in places if name in OF_CALL]
        self.weights = [place for place, name in places if name not in OF_CALL]
        self.bias = self.names.index("selection_bias") if "selection_bias" in self.names else None
        self.has_choice = "ids" in self.names
        self.top_k = 0 if self.has_choice or not self.spec.routing else self.spec.routing.top_k

    def num_experts(self, tensors: list[Tensor]) -> int:
        """All that ids can name."""
        if self.spec.routing is not None:
            return self.spec.routing.num_experts
        named = dict(zip(self.names, tensors, strict=True))
        if "expert_map" in named:
            return named["expert_map"].shape[0]
        options = self.spec.experts
        return as_stacks(named, options)["down"].shape[0] + options.identity_experts


form_of = lru_cache(maxsize=_MAX_LAYERS)(Form)


def run_moe(x: Tensor, tensors: list[Tensor], names: str, spec: str, count: bool) -> Outputs:
    form = form_of(names, spec)
    y, ids, weights, counts = _empty_outputs(x, tensors, form, count)
    if count:
        counts.zero_()
    # `tensors` may now hold a converted copy, which has to last until the launch.
    layer, tensors = _layer_for(form, tensors)
    inputs: dict[str, Any] = {name: _with_rows(tensors[place]) for place, name in form.inputs}
    if not form.has_choice:
        layer(_with_rows(x), y, record=(ids, weights), counts=counts if count else None, **inputs)
        return y, ids, weights, counts

    x = _with_rows(x)
    routed, shared = layer
    routed(x, out=y, **inputs)
    if shared is not None:
        y += _shared_output(shared, x, dict(zip(form.names, tensors, strict=True)))
    if count:
        _count_slots(counts, inputs["ids"], inputs.get("skip"))
    return y, ids, weights, counts


def run_route(x: Tensor, tensors: list[Tensor], names: str, spec: str) -> tuple[Tensor, Tensor]:
    form = form_of(names, spec)
    _require_router(form)
    layer, tensors = _layer_for(form, tensors)
    inputs = {name: _with_rows(tensors[place]) for place, name in form.inputs}
    choice: tuple[Tensor, Tensor] = layer.route(_with_rows(x), **inputs)
    return choice


def fake_moe(x: Tensor, tensors: list[Tensor], names: str, spec: str, count: bool) -> Any:
    _require_one_device(x, tensors, names)
    return _empty_outputs(x, tensors, form_of(names, spec), count)


def fake_route(x: Tensor, tensors: list[Tensor], names: str, spec: str) -> Any:
    _require_one_device(x, tensors, names)
    _require_router(form_of(names, spec))
    return _empty_choice(x, form_of(names, spec))


def under_autocast(operator: Any, x: Tensor, tensors: list[Tensor], names: str, *rest: Any) -> Any:
    """The GPU's experts multiply in BF16, and refuse FP32 weights. Nothing else needs a cast."""
    tensors = [
        tensor.bfloat16() if name in _MATRICES and tensor.dtype == torch.float32 else tensor
        for name, tensor in zip(names.split(), tensors, strict=True)
    ]
    with torch.autocast("cuda", enabled=False):
        return operator(x, tensors, names, *rest)


def _require_one_device(x: Tensor, tensors: list[Tensor], names: str) -> None:
    """One offloaded weight brings a real call here, where it would get uninitialised memory."""
    for name, tensor in zip(names.split(), tensors, strict=True):
        if tensor.device != x.device:
            raise ValueError(
                f"{name}: expected a tensor on {x.device}, like x, got {tensor.device}"
            )


def _empty_outputs(x: Tensor, tensors: list[Tensor], form: Form, count: bool) -> Outputs:
    """An output that a call does not make has no elements."""
    ids, weights = _empty_choice(x, form)
    counts = x.new_empty(form.num_experts(tensors) if count else 0, dtype=torch.int64)
    return x.new_empty(x.shape), ids, weights, counts


def _empty_choice(x: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    if x.dim() != 2:
        raise ValueError(f"x: expected shape [T, H], got {list(x.shape)}")
    shape = x.shape[0], form.top_k
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


def _require_router(form: Form) -> None:
    if form.has_choice:
        raise ValueError("ids: expected none for route, which chooses them")


def _with_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() and tensor.stride(-1) == 1 else tensor.contiguous()


def _layer_for(form: Form, tensors: list[Tensor]) -> tuple[Any, list[Tensor]]:
    if form.bias is not None and tensors[form.bias].dtype != torch.float32:
        tensors = list(tensors)
        tensors[form.bias] = tensors[form.bias].float()
    key: list[Any] = [form]
    for place in form.weights:
        tensor = tensors[place]
        key += tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    layer = _layers.get(tuple(key))
    if layer is None:
        layer = _make_layer(form, dict(zip(form.names, tensors, strict=True)))
        with _lock:
            if len(_layers) >= _MAX_LAYERS:
                del _layers[next(iter(_layers))]
            _layers[tuple(key)] = layer
    return layer, tensors


def _make_layer(form: Form, tensors: dict[str, Tensor]) -> Layer | tuple[Experts, Experts | None]:
    spec = form.spec
    with getattr(_layer, "unowned", nullcontext)():
        routed = _make_experts(tensors, spec.experts, "")
        shared = spec.shared and _make_experts(tensors, spec.shared, SHARED)
        if form.has_choice or spec.routing is None:
            return routed, shared
        router = {name: tensors.get(name) for name in (*OF_ROUTER, "shared_gate")}
        return Layer(routing=spec.routing, experts=routed, shared=shared, **router)


def _make_experts(tensors: dict[str, Tensor], options: ExpertsOptions, prefix: str) -> Experts:
    arguments: dict[str, Any] = {**vars(options), **as_stacks(tensors, options, prefix)}
    del arguments["transposed"]
    if options.output_scale == 1:
        del arguments["output_scale"]
    if prefix + "expert_map" in tensors:
        arguments["expert_map"] = tensors["expert_map"]
    return Experts(**arguments)


def _shared_output(shared: Experts, x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    """The library's layer takes no weights from its caller, so this is a launch of its own."""
    ids = x.new_zeros((len(x), 1), dtype=torch.int32)
    if "skip" in tensors:
        ids.masked_fill_(tensors["skip"][:, None], -1)
    if "shared_gate" not in tensors:
        return shared(x, ids, x.new_ones(ids.shape))
    return shared(x, ids, (x.float() * tensors["shared_gate"]).sum(1, keepdim=True).sigmoid())


def _count_slots(counts: Tensor, ids: Tensor, skip: Tensor | None) -> None:
    is_used = (ids >= 0) & (ids < len(counts))
    if skip is not None:
        is_used &= ~skip[:, None]
    counts.index_add_(0, (ids * is_used).flatten(), is_used.flatten().long())
