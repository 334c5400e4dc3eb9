"""The operations. T tokens, H hidden width, I expert width, E experts, k experts per token."""

import json
import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from moefuse import _mps
from moefuse._borrower import Borrower, lend
from moefuse._borrower import unowned as unowned
from moefuse._hub import folder_for
from moefuse._native import native
from moefuse._ranks import TIMEOUT_SECONDS, Members, is_alone, join, place_in
from moefuse._shortcut import add_shortcuts
from moefuse._spec import Activation, Fields, Routing, by_name
from moefuse._tensors import dtype_name, empty_choice, output_for, require_writable, run
from moefuse._unseen import check_inputs

# A PyTorch, NumPy, JAX or CuPy tensor.
Array = TypeVar("Array")
# The constructors' arguments that are neither tensors nor specs.
_OPTIONS = {"format", "precise", "interleaved", "weight_on_input", "identity_experts"}
_OPTIONS |= {"output_scale", "activations", "router_has_own_input"}


def route(logits: Array, routing: Routing, selection_bias: Any = None) -> tuple[Array, Array]:
    """Each token's experts, best first: int32 ids and float32 weights, both [T, k].

    `logits` is [T, E]. `selection_bias` ([E], float32) is added to the scores for ranking alone.
    """
    _require("routing", routing, Routing)
    check_inputs([logits], depth=1)
    return route_as("int32", logits, routing, selection_bias)


def route_as(
    id_dtype: str, logits: Array, routing: Routing, selection_bias: Any = None
) -> tuple[Array, Array]:
    """`route`, with ids of int32 or, except on `mps`, of int64."""
    ids, weights = empty_choice("logits", logits, routing.top_k, id_dtype)
    if _mps.holds(logits):
        _mps.route(routing, logits, selection_bias, ids, weights)
        return ids, weights
    run(_router(routing), logits=logits, selection_bias=selection_bias, ids=ids, weights=weights)
    return ids, weights


class Experts(Borrower):
    """The experts and their weighted sum, for callers that do their own routing.

    `gate_up` is [E, 2I, H] with the gate rows first, and `down` is [E, H, I]. Unquantised weights
    may be transposed views. Quantised ones have scales, whose shape tells their blocks; uint8
    scales are E8M0. All are borrowed: an update in place takes effect on the next call. `precise`
    keeps activations at 16 bits or more with quantised weights. `activations="fp8"` rounds them to
    8 bits with "mxfp4" weights, which is faster on Hopper; other devices keep their wider ones.

    `format` names weights whose codes are packed along the last axis into integers. With
    `interleaved`, gate and up rows alternate. With `weight_on_input`, a slot adds
    `expert(weight * x)`. The `identity_experts` ids from E on add `weight * x`.

    With `up` ([E, I, H]), `gate_up` and its scale and bias are the gate's alone. `expert_map`
    (int32) gives each of the whole model's ids its place among these experts, or -1.
    `output_scale` multiplies each token's sum.

    GGUF's formats, such as "q4_k", take blocks in uint8, [E, rows, bytes]. A tuple gives each
    projection its own: (gate_up, down), or (gate, up, down).

    "int4" weights may have zero points, uint8 in the shape of their scales. "nvfp4" weights have
    e4m3 scales, and float32 global scales that multiply whole matrices: [E], or [E, 2] for both.
    """

    def __init__(
        self,
        gate_up: Any,
        down: Any,
        activation: Activation = Activation(),
        gate_up_scale: Any = None,
        down_scale: Any = None,
        gate_up_bias: Any = None,
        down_bias: Any = None,
        precise: bool = False,
        *,
        format: str | Sequence[str | None] | None = None,
        interleaved: bool = False,
        weight_on_input: bool = False,
        identity_experts: int = 0,
        up: Any = None,
        up_scale: Any = None,
        up_bias: Any = None,
        expert_map: Any = None,
        output_scale: float = 1.0,
        gate_up_zero_point: Any = None,
        up_zero_point: Any = None,
        down_zero_point: Any = None,
        gate_up_global_scale: Any = None,
        up_global_scale: Any = None,
        down_global_scale: Any = None,
        activations: str | None = None,
    ) -> None:
        self._borrow({name: value for name, value in locals().items() if name != "self"})

    def __call__(
        self, x: Array, ids: Any, weights: Any, out: Array | None = None, *, skip: Any = None
    ) -> Array:
        """`x` is [T, H], and `out` may be `x`. `ids` and `weights` are [T, k].

        Ids may repeat, and one outside [0, E + identity_experts) adds nothing. A row that `skip`
        ([T], bool) marks comes out as zeros.
        """
        self._begin_call([x, weights, out], [out])
        result: Array = output_for(x, out)
        run(self._call, x=x, ids=ids, weights=weights, out=result, skip=skip)
        return result

    def warm(self, top_k: int, dtype: Any = "bfloat16") -> None:
        """Compiles and loads the kernels for `top_k` ids to a token and an `x` of `dtype`."""
        self._follow()
        self._members("warm", top_k, dtype_name(dtype))

    def _make(self, **arguments: Any) -> None:
        self._spec = experts_spec(**arguments)
        self._members = native.make_experts(*by_name(self._spec))
        self._bind(self._members("call"))


class Layer(Borrower):
    """Router, experts and combine.

    `router_weight` is [E, H], or None if each call brings logits. The biases are [E]. `shared` is
    one expert (E = 1) that every token gets, with weight 1 or `sigmoid(x @ shared_gate.T)` for a
    `shared_gate` of [1, H]. `expert_scale` ([E]) multiplies the routing weights. `expert_table`
    ([V, k]) gives each token id its experts. With `router_has_own_input`, a call without a
    `router_input` is refused. All weights are borrowed.

    With `group`, a `torch.distributed` process group, `experts` are this rank's alone (see
    `experts_of`), and every rank makes each call with its own tokens. `max_tokens` chooses the
    fast path for GPUs on one NVLink, for calls of up to that many tokens. A call that waits for
    another rank for longer than `timeout` seconds fails.
    """

    _has_group = False

    def __init__(
        self,
        router_weight: Any,
        routing: Routing,
        experts: Experts,
        selection_bias: Any = None,
        logit_bias: Any = None,
        shared: Experts | None = None,
        *,
        shared_gate: Any = None,
        expert_scale: Any = None,
        expert_table: Any = None,
        router_has_own_input: bool = False,
        group: Any = None,
        max_tokens: int | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        arguments = dict(locals())
        for name in ("self", "group", "max_tokens", "timeout"):
            del arguments[name]
        if is_alone(group, max_tokens):
            self._borrow(arguments)
            return
        shard = native.make_shard(*place_in(group), *_layer_spec(**self._hold(arguments)))
        self._join(shard, group, max_tokens, timeout)

    @classmethod
    def from_pretrained(
        cls,
        folder: str | os.PathLike[str],
        /,
        layer: int | None = None,
        device: Any = "cpu",
        group: Any = None,
        *,
        max_tokens: int | None = None,
        timeout: float = TIMEOUT_SECONDS,
        activations: str | None = None,
    ) -> "Layer":
        """One layer of a checkpoint folder; without `layer`, its first MoE layer.

        A string like "owner/name" that is no folder is a model on the Hugging Face Hub, of which
        only this layer's shards are downloaded. `device` is "cpu", "cuda", "cuda:N", "auto" or a
        `torch.device`. With `group`, each rank reads only its own experts; see the class.
        `activations` is as for `Experts`, and covers a shared expert only if that is MXFP4.
        """
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"folder: expected a path, got {type(folder).__name__}")
        loaded = cls.__new__(cls)
        place = None if is_alone(group, max_tokens) else place_in(group)
        source = os.fsencode(folder_for(folder, layer)), layer, str(device), activations
        if place is None:
            loaded._adopt(native.load_layer(*source))
        else:
            loaded._join(native.read_shard(*place, *source), group, max_tokens, timeout)
        return loaded

    def __call__(
        self,
        x: Array,
        out: Array | None = None,
        *,
        router_input: Any = None,
        token_ids: Any = None,
        bias_rows: Any = None,
        replay: Any = None,
        record: tuple[Any, Any] | None = None,
        counts: Any = None,
        logits: Any = None,
        skip: Any = None,
    ) -> Array:
        """`x` is [T, H] in bfloat16, float16 or float32, and `out` may be `x`.

        The router reads `router_input` in place of `x`. `token_ids` and `bias_rows` ([T]) pick each
        token's row of `expert_table` and of a `selection_bias` of [B, E]. `replay` ([T, k]) gives
        the ids to use, which the router still weighs. `record` is a pair of integer and float32
        tensors ([T, k]) that receive the ids and weights. `counts` ([E], int64) grows by the slots
        that each expert got. `logits` ([T, E]) are for a layer without a router weight. A row that
        `skip` ([T], bool) marks comes out as zeros, and gets no expert.
        """
        extras = _extras(router_input, token_ids, bias_rows, replay, record, counts, logits, skip)
        self._begin_call([x, router_input, logits, out], [out, counts, *(record or ())])
        result: Array = output_for(x, out)
        run(self._call, x=x, out=result, **extras)
        return result

    def route(
        self,
        x: Array,
        *,
        router_input: Any = None,
        token_ids: Any = None,
        bias_rows: Any = None,
        replay: Any = None,
        counts: Any = None,
        logits: Any = None,
        skip: Any = None,
    ) -> tuple[Array, Array]:
        """The ids and weights that a call with the same arguments uses, to the bit."""
        extras = _extras(router_input, token_ids, bias_rows, replay, None, counts, logits, skip)
        self._begin_call([x, router_input, logits], [counts])
        ids, weights = empty_choice("x", x, self._top_k)
        run(self._route, x=x, ids=ids, weights=weights, **extras)
        return ids, weights

    def warm(self, dtype: Any = "bfloat16") -> None:
        """Compiles and loads the kernels for an `x` of `dtype`, ahead of the first call."""
        self._follow()
        self._members("warm", dtype_name(dtype))

    def check(self) -> None:
        """Raises if a call on the fast path, which has finished, gave up on another rank.

        That call's output is NaN. Later calls raise too.
        """
        self._members("check")()

    def __getstate__(self) -> dict[str, Any]:
        if self._has_group:
            raise TypeError(
                "a layer with a group cannot be copied or pickled: each rank makes its own"
            )
        return super().__getstate__()

    @cached_property
    def _arguments(self) -> dict[str, Any]:  # type: ignore[override]
        """Those that would make this loaded layer. A constructed one has set its own."""

        def convert(fields: dict[str, Any]) -> Any:
            if "tensor" in fields:
                return self._members("tensor", fields["tensor"])
            kinds = {"top_k": Routing, "clamp": Activation, "gate_up": Experts}
            return next((kind for key, kind in kinds.items() if key in fields), dict)(**fields)

        arguments: dict[str, Any] = json.loads(self._members("arguments"), object_hook=convert)
        return arguments

    def _make(self, **arguments: Any) -> None:
        if self._has_group:
            raise RuntimeError(
                "a weight's storage has moved or been freed, so each rank needs a new layer"
            )
        self._adopt(native.make_layer(*_layer_spec(**arguments)))

    def _join(self, shard: Members, group: Any, max_tokens: int | None, timeout: float) -> None:
        self._has_group = True
        self._adopt(join(shard, group, max_tokens, timeout))

    def _adopt(self, members: Members) -> None:
        self._members = members
        self._route = members("route")
        self._top_k = members("top_k")
        self._bind(members("call"))


add_shortcuts(Experts, Layer)


def experts_spec(activation: Activation, **arguments: Any) -> Fields:
    _require("activation", activation, Activation)
    formats = arguments.get("format")
    if not isinstance(formats, tuple | list):
        return _lent(arguments, activation=activation)
    has_up = arguments.get("up") is not None
    if len(formats) != 2 and not (has_up and len(formats) == 3):
        raise ValueError(
            f"format: expected (gate_up, down), or with `up` also (gate, up, down), got {formats!r}"
        )
    each = Fields(gate_up=formats[0], up=formats[-2], down=formats[-1])
    return _lent(arguments, activation=activation, format=each)


def _layer_spec(
    routing: Routing, experts: Experts, shared: Experts | None, **arguments: Any
) -> tuple[Any, ...]:
    def spec_of(name: str, part: Experts) -> Fields:
        _require(name, part, Experts)
        part._follow()
        return part._spec

    _require("routing", routing, Routing)
    fields = _lent(arguments, routing=routing, experts=spec_of("experts", experts))
    if shared is not None:
        fields["shared"] = spec_of("shared", shared)
    return by_name(fields)


def _lent(arguments: dict[str, Any], **specs: Any) -> Fields:
    lent = {name: lend(name, value) for name, value in arguments.items() if name not in _OPTIONS}
    return Fields(arguments | lent | specs)


@lru_cache
def _router(routing: Routing) -> Any:
    return native.make_route(*by_name(routing))


def _extras(
    router_input: Any,
    token_ids: Any,
    bias_rows: Any,
    replay: Any,
    record: Any,
    counts: Any,
    logits: Any,
    skip: Any,
) -> dict[str, Any]:
    """By the names that errors use, in the order that the library reads them."""
    if (
        router_input
        is token_ids
        is bias_rows
        is replay
        is record
        is counts
        is logits
        is skip
        is None
    ):
        return {}
    if record is None:
        record = (None, None)
    elif not isinstance(record, tuple | list) or [part is None for part in record] != [False] * 2:
        raise ValueError(f"record: expected a pair of tensors, got {type(record).__name__}")
    outputs = {"record.ids": record[0], "record.weights": record[1], "counts": counts}
    for name, tensor in outputs.items():
        if tensor is not None:
            require_writable(name, tensor)
    inputs = {"router_input": router_input, "token_ids": token_ids, "bias_rows": bias_rows}
    return {**inputs, "replay": replay, **outputs, "logits": logits, "skip": skip}


def _require(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name}: expected a moefuse.{kind.__name__}, got {type(value).__name__}")
