"""What the operator runs on real tensors: the library's own layer, made for their addresses.

Making a layer costs far more than calling it, so layers are kept. A kept layer is found by all that
it was made from, and owns none of it. It is therefore never stale, and keeps no weights alive.
"""

import weakref
from collections import OrderedDict
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse._layer import Experts, Layer, unowned
from moefuse._torch.lasting import lasting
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
# Each step on it is one call into C, which threads and finalisers cannot interrupt.
_layers: OrderedDict[tuple[Any, ...], "_Kept"] = OrderedDict()

_NARROWEST = 32
# In the order in which the library reads them.
_AFTER_X = ["y", "router_input", "token_ids", "bias_rows", "replay", "ids", "weights", "counts"]
_AFTER_X += ["logits", "skip"]
_MATRICES = {prefix + name for prefix in ("", SHARED) for name in PROJECTIONS}


class _Kept(NamedTuple):
    layer: Any
    # The library reads `selection_bias` in FP32. Any other is copied here for each call.
    bias: Tensor | None
    storages: list[weakref.ref[Any]]


class Form:
    """What follows from a call's constants alone."""

    def __init__(self, names: str, spec: str) -> None:
        self.names = names.split()
        self.spec = parse(spec)
        check_names(self.spec, self.names)
        places = list(enumerate(self.names))
        self.inputs = [(place, name) for place, name in places if name in OF_CALL]
        self.weights = [place for place, name in places if name not in OF_CALL]
        self.has_choice = "ids" in self.names
        self.has_experts = "down" in self.names

    def by_name(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.names, tensors, strict=True))


form_of = lru_cache(maxsize=_MAX_LAYERS)(Form)


def run_moe(
    x: Tensor, tensors: list[Tensor], names: str, spec: str, record: bool, count: bool
) -> list[Tensor]:
    form = form_of(names, spec)
    _check_moe(x, form, record)
    layer = layer_for(x, form, tensors)
    x = _with_rows(x)
    inputs: dict[str, Any] = {name: _with_rows(tensors[place]) for place, name in form.inputs}
    if form.has_choice:
        y = _run_experts(layer[0], layer[1], x, form.by_name(tensors) | inputs)
        return [y, _count_slots(x, form, tensors)] if count else [y]
    if not (inputs or record or count):
        return [layer(x)]
    outputs = {"y": x.new_empty(x.shape)}
    if record:
        outputs["ids"], outputs["weights"] = _empty_choice(x, form)
    if count:
        outputs["counts"] = _zero_counts(x, form, tensors)
    # The keywords of a layer's call would cost twice as much as the rest.
    layer._call(x, *map((inputs | outputs).get, _AFTER_X))
    return list(outputs.values())


def run_route(x: Tensor, tensors: list[Tensor], names: str, spec: str) -> list[Tensor]:
    form = form_of(names, spec)
    _check_route(x, form)
    layer = layer_for(x, form, tensors)
    inputs = {name: _with_rows(tensors[place]) for place, name in form.inputs}
    return list(layer.route(_with_rows(x), **inputs))[::-1]


def fake_moe(
    x: Tensor, tensors: list[Tensor], names: str, spec: str, record: bool, count: bool
) -> list[Tensor]:
    form = form_of(names, spec)
    _check_moe(x, form, record)
    _require_one_device(x, form.by_name(tensors))
    choice = _empty_choice(x, form) if record else ()
    return [x.new_empty(x.shape), *choice, *([_zero_counts(x, form, tensors)] if count else [])]


def fake_route(x: Tensor, tensors: list[Tensor], names: str, spec: str) -> list[Tensor]:
    form = form_of(names, spec)
    _check_route(x, form)
    _require_one_device(x, form.by_name(tensors))
    return list(_empty_choice(x, form))[::-1]


def under_autocast(operator: Any, x: Tensor, tensors: list[Tensor], names: str, *rest: Any) -> Any:
    """The GPU's experts multiply in BF16, and refuse FP32 weights. Nothing else needs a cast."""
    tensors = [
        tensor.bfloat16() if name in _MATRICES and tensor.dtype == torch.float32 else tensor
        for name, tensor in zip(names.split(), tensors, strict=True)
    ]
    with torch.autocast("cuda", enabled=False):
        return operator(x, tensors, names, *rest)


def _check_moe(x: Tensor, form: Form, record: bool) -> None:
    _require_rows(x)
    if not form.has_experts:
        raise ValueError("gate_up: expected a tensor, got none")
    if record and form.has_choice:
        raise ValueError("record: expected False with given ids, which are their own record")


def _check_route(x: Tensor, form: Form) -> None:
    _require_rows(x)
    if form.has_choice:
        raise ValueError("ids: expected none for route, which chooses them")


def _require_rows(x: Tensor) -> None:
    if x.dim() != 2:
        raise ValueError(f"x: expected shape [T, H], got {list(x.shape)}")


def _require_one_device(x: Tensor, tensors: dict[str, Tensor]) -> None:
    """One weight on `meta` brings a real call to the fake, which returns uninitialised memory."""
    for name, tensor in tensors.items():
        if tensor.device != x.device:
            raise ValueError(
                f"{name}: expected a tensor on {x.device}, like x, got {tensor.device}"
            )


def _empty_choice(x: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    assert form.spec.routing is not None
    shape = x.shape[0], form.spec.routing.top_k
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


def _zero_counts(x: Tensor, form: Form, tensors: list[Tensor]) -> Tensor:
    """An entry for each expert that an id can name."""
    named, options = form.by_name(tensors), form.spec.experts
    if "expert_map" in named:
        return x.new_zeros(named["expert_map"].shape[0], dtype=torch.int64)
    held = as_stacks(named, options)["down"].shape[0]
    return x.new_zeros(held + options.identity_experts, dtype=torch.int64)


def _with_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()


def layer_for(x: Tensor, form: Form, tensors: list[Tensor]) -> Any:
    parts: list[Any] = [form, x.device, form.has_experts or x.shape[1]]
    for place in form.weights:
        tensor = tensors[place]
        parts += tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    key = tuple(parts)
    layer, bias, _ = _layers.get(key) or _keep(key, x, form, tensors)
    if bias is not None:
        bias.copy_(tensors[form.names.index("selection_bias")])
    return layer


def _keep(key: tuple[Any, ...], x: Tensor, form: Form, tensors: list[Tensor]) -> _Kept:
    named, copy = form.by_name(tensors), None
    bias = named.get("selection_bias")
    if bias is not None and bias.dtype != torch.float32 and bias.is_floating_point():
        copy = named["selection_bias"] = lasting(bias, bias.shape, torch.float32, bias.data_ptr())
    layer = _make_layer(x, form, named)
    storages = [tensors[place].untyped_storage() for place in form.weights if x.is_cpu]
    kept = _Kept(layer, copy, [weakref.ref(s, partial(_forget, key)) for s in storages])
    _layers[key] = kept
    if len(_layers) > _MAX_LAYERS:
        _layers.popitem(last=False)
    return kept


def _forget(key: tuple[Any, ...], _: object) -> None:
    """The CPU's scratch memory goes with its last layer, so a layer goes with its last weight."""
    kept = _layers.get(key)
    if kept is not None and all(storage() is None for storage in kept.storages):
        _layers.pop(key, None)


def _make_layer(
    x: Tensor, form: Form, tensors: dict[str, Tensor]
) -> Layer | tuple[Experts, Experts | None]:
    _require_one_device(x, tensors)
    spec, shared = form.spec, None
    if form.has_experts:
        routed = _make_experts(tensors, spec.experts, "")
        shared = _make_experts(tensors, spec.shared, SHARED) if spec.shared else None
    else:
        assert spec.routing is not None
        routed = _idle_experts(x, spec.routing.num_experts)
    if form.has_choice or spec.routing is None:
        return routed, shared
    router: dict[str, Any] = {name: tensors.get(name) for name in (*OF_ROUTER, "shared_gate")}
    with unowned():
        return Layer(routing=spec.routing, experts=routed, shared=shared, **router)


def _make_experts(tensors: dict[str, Tensor], options: ExpertsOptions, prefix: str) -> Experts:
    arguments: dict[str, Any] = {**vars(options), **as_stacks(tensors, options, prefix)}
    del arguments["transposed"]
    with unowned():
        return Experts(**arguments, expert_map=tensors.get(prefix + "expert_map"))


def _idle_experts(x: Tensor, count: int) -> Experts:
    """The library has no router without experts. These are the smallest, and never run."""
    gate_up = lasting(x, (1, 2 * _NARROWEST, x.shape[1]), torch.bfloat16)
    down = gate_up[:, :_NARROWEST].view(1, -1, _NARROWEST)
    return Experts(gate_up, down, identity_experts=count - 1)


def _run_experts(
    routed: Experts, shared: Experts | None, x: Tensor, tensors: dict[str, Tensor]
) -> Tensor:
    skip = {"skip": tensors["skip"]} if "skip" in tensors else {}
    y = routed(x, tensors["ids"], tensors["weights"], **skip)
    if shared is None:
        return y
    # The library's layer takes no weights from its caller, so this is a launch of its own.
    ids = x.new_zeros((len(x), 1), dtype=torch.int32)
    if "shared_gate" in tensors:
        weights = (x.float() * tensors["shared_gate"]).sum(1, keepdim=True).sigmoid()
    else:
        weights = x.new_ones(ids.shape)
    return y.add_(shared(x, ids, weights, **skip))


def _count_slots(x: Tensor, form: Form, tensors: list[Tensor]) -> Tensor:
    counts, named = _zero_counts(x, form, tensors), form.by_name(tensors)
    is_used = (named["ids"] >= 0) & (named["ids"] < len(counts))
    if "skip" in named:
        is_used &= ~named["skip"][:, None]
    return counts.index_add_(0, (named["ids"] * is_used).flatten(), is_used.flatten().long())
