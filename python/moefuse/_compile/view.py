"""Translates an FX graph of functional ATen ops, one by one, into the planner's view."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from moefuse import _mps

aten = torch.ops.aten

_MAX_RANK = 4
_MAX_SIZE = 2**31
AXIS_OPS = ("slice", "softmax", "sum", "top_k", "gather", "scatter")


@dataclass
class Node:
    """`moefuse::graph::Node`. include/moefuse/graph.h says what each op does with the fields."""

    op: str
    inputs: list[fx.Node] = field(default_factory=list)
    axis: int = -1
    start: Any = 0
    count: Any = 0
    factor: float = 1.0
    offset: float = 0.0
    lower: Any = -math.inf
    upper: Any = math.inf


def hint(size: Any) -> Any:
    """A size as it was traced, without tying the graph to it. None if it depends on data."""
    size = size.meta["val"] if isinstance(size, fx.Node) else size
    return size.node.hint if isinstance(size, torch.SymInt) else size


def value_of(node: fx.Node) -> Any:
    """The node's fake tensor. A ranking returns values and indices, and stands for indices."""
    value = node.meta.get("val")
    return value[1] if node.target in _RANKINGS and value is not None else value


def _is_describable(node: fx.Node) -> bool:
    value = value_of(node)
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.device.type in ("cpu", "cuda", "mps")
        and value.dim() <= _MAX_RANK
        and all(
            size is not None and size < _MAX_SIZE
            for size in map(hint, (*value.shape, *value.stride()))
        )
    )


def _shape(node: fx.Node) -> list[int]:
    return [hint(size) for size in value_of(node).shape]


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) for value in values)


# Each of these takes its op's arguments, and returns None for a form that the view cannot express.


def _add(a: fx.Node, b: Any, alpha: Any = 1) -> Node | None:
    if _are_numbers(b, alpha):
        return Node("affine", [a], offset=b * alpha)
    return Node("add", [a, b]) if alpha == 1 else None


def _mul(a: fx.Node, b: Any) -> Node:
    return Node("affine", [a], factor=b) if _are_numbers(b) else Node("mul", [a, b])


def _div(a: fx.Node, b: Any) -> Node:
    return Node("affine", [a], factor=1 / b) if _are_numbers(b) and b else Node("div", [a, b])


def _clamp(a: fx.Node, min: Any = None, max: Any = None) -> Node:
    lower, upper = -math.inf if min is None else min, math.inf if max is None else max
    return Node("clamp", [a], lower=lower, upper=upper)


def _sum(a: fx.Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node | None:
    return Node("sum", [a], axis=dim[0]) if dim and len(dim) == 1 else None


def _topk(a: fx.Node, k: Any, dim: int = -1, largest: bool = True, sorted: Any = 1) -> Node | None:
    return Node("top_k", [a], axis=dim, count=k) if largest else None


def _sort(a: fx.Node, dim: int = -1, descending: bool = False, stable: Any = None) -> Node | None:
    return _topk(a, value_of(a).shape[dim], dim, descending) if value_of(a).dim() else None


def _max(a: fx.Node, dim: int | None = None, keepdim: bool = False) -> Node | None:
    return None if dim is None else _topk(a, 1, dim)


def _is_row_index(a: fx.Node, dim: int, index: fx.Node) -> bool:
    """PyTorch lets an index cover only some of the rows, and on other axes it is not shared."""
    return dim in (-1, len(_shape(a)) - 1) and _shape(a)[:-1] == _shape(index)[:-1]


def _gather(a: fx.Node, dim: int, index: fx.Node, sparse_grad: bool = False) -> Node | None:
    return Node("gather", [a, index]) if _is_row_index(a, dim, index) else None


def _scatter(a: fx.Node, dim: int, index: fx.Node, value: Any) -> Node | None:
    return Node("scatter", [a, index], offset=value) if _is_row_index(a, dim, index) else None


def _index(a: fx.Node, indices: list[Any]) -> Node | None:
    if len(indices) != 1 or value_of(indices[0]).dtype not in (torch.int32, torch.int64):
        return None
    return Node("gather", [a, indices[0]], axis=0)


def _slice(a: fx.Node, dim: int = 0, start: Any = 0, end: Any = None, step: Any = 1) -> Node | None:
    if step != 1 or isinstance(start, fx.Node) or isinstance(end, fx.Node):
        return None
    first, last, _ = slice(start, end).indices(_shape(a)[dim])
    return Node("slice", [a], axis=dim, start=first, count=max(last - first, 0))


def _select(a: fx.Node, dim: int, index: Any) -> Node | None:
    if not isinstance(index, int):
        return None
    return Node("slice", [a], axis=dim, start=index % _shape(a)[dim], count=1)


def _linear(x: fx.Node, transposed: fx.Node, *bias: fx.Node) -> Node | None:
    is_transpose = transposed.target is aten.t.default or (
        transposed.target is aten.permute.default and transposed.args[1] == [1, 0]
    )
    return Node("linear", [x, transposed.all_input_nodes[0], *bias]) if is_transpose else None


def _addmm(bias: fx.Node, x: fx.Node, other: fx.Node, beta: Any = 1, alpha: Any = 1) -> Node | None:
    return _linear(x, other, bias) if beta == 1 and alpha == 1 else None


def _getitem(parts: fx.Node, which: int) -> Node | None:
    whole = parts.all_input_nodes[0] if parts.all_input_nodes else parts
    if parts.target in _SPLITS and _is_describable(whole):
        position = 1 if parts.target is aten.unbind.int else 2
        dim: Any = (
            parts.args[position] if len(parts.args) > position else parts.kwargs.get("dim", 0)
        )
        sizes = [1 if position == 1 else part.shape[dim] for part in parts.meta["val"]]
        return Node("slice", [whole], axis=dim, start=sum(sizes[:which]), count=sizes[which])
    ranking = _translate(parts) if parts.target in _RANKINGS else None
    if ranking is None or ranking.axis not in (-1, len(_shape(whole)) - 1):
        return None
    return Node("reshape", [parts]) if which == 1 else Node("gather", [whole, parts])


def _unary(op: str) -> Callable[..., Node]:
    return lambda a, *_, **__: Node(op, [a])


_RANKINGS: dict[Any, Callable[..., Node | None]] = {
    aten.topk.default: _topk,
    aten.max.dim: _max,
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
}
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
_RESHAPES = [aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default]
_RESHAPES += [aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims]

_OPS: dict[Any, Callable[..., Node | None]] = {
    **_RANKINGS,
    **dict.fromkeys(_RESHAPES, _unary("reshape")),
    **dict.fromkeys([aten._to_copy.default, aten.clone.default], _unary("copy")),
    **dict.fromkeys([aten.add.Tensor, aten.add.Scalar], _add),
    **dict.fromkeys([aten.mul.Tensor, aten.mul.Scalar], _mul),
    **dict.fromkeys([aten.div.Tensor, aten.div.Scalar], _div),
    **dict.fromkeys([aten.clamp.default, aten.clamp_min.default], _clamp),
    **dict.fromkeys(
        [aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default],
        lambda *_, **__: Node("fill"),
    ),
    aten.clamp_max.default: lambda a, max: _clamp(a, None, max),
    aten.expand.default: _unary("expand"),
    aten.sigmoid.default: _unary("sigmoid"),
    aten.silu.default: _unary("silu"),
    aten.sqrt.default: _unary("sqrt"),
    aten.pow.Tensor_Scalar: lambda a, exponent: Node("sqrt", [a]) if exponent == 0.5 else None,
    aten.softplus.default: lambda a, beta=1, threshold=20: Node(
        "softplus", [a], factor=beta, upper=threshold
    ),
    aten._softmax.default: lambda a, dim, _: Node("softmax", [a], axis=dim),
    aten.sum.dim_IntList: _sum,
    aten.argmax.default: _max,
    aten.gather.default: _gather,
    aten.scatter.value: _scatter,
    aten.index.Tensor: _index,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.logical_not.default: _unary("is_zero"),
    aten.bitwise_not.default: lambda a: (
        Node("is_zero", [a]) if value_of(a).dtype == torch.bool else None
    ),
    aten.eq.Scalar: lambda a, other: Node("is_zero", [a]) if other == 0 else None,
    aten.masked_fill.Scalar: lambda a, mask, value: Node("masked_fill", [a, mask], offset=value),
    aten.mm.default: _linear,
    aten.addmm.default: _addmm,
    aten.bmm.default: lambda a, b: Node("mat_vec", [a, b]) if _shape(b)[-1] == 1 else None,
    operator.getitem: _getitem,
}


def _translate(source: fx.Node) -> Node | None:
    if source.op != "call_function" or source.target not in _OPS or not _is_describable(source):
        return None
    # The backward pass would repeat this step in PyTorch, and might then choose other experts.
    if "recompute" in source.meta:
        return None
    tensors = (n for n in source.all_input_nodes if isinstance(value_of(n), torch.Tensor))
    if not all(map(_is_describable, tensors)):
        return None
    node = _OPS[source.target](*source.args, **source.kwargs)
    if node is None or not all(isinstance(n, fx.Node) and _is_describable(n) for n in node.inputs):
        return None
    # A scalar has no axis, though PyTorch lets some ops pretend so.
    if node.inputs and node.op in AXIS_OPS and not _shape(node.inputs[0]):
        return None
    constants = (
        node.factor,
        node.offset,
        *map(hint, (node.lower, node.upper, node.start, node.count)),
    )
    return node if _are_numbers(*constants) else None


class View:
    """The planner's nodes, each beside the FX node that it came from."""

    def __init__(self, graph: fx.Graph) -> None:
        self.sources: list[fx.Node] = []
        self.nodes: list[Node] = []
        for source in graph.nodes:
            # The parts of a split are slices of its input, so the split itself reads nothing.
            if source.target in _SPLITS and all(map(_translate, source.users)):
                continue
            unknown = Node("other" if source.all_input_nodes else "input", source.all_input_nodes)
            if source.op != "output":
                self.sources.append(source)
                self.nodes.append(_translate(source) or unknown)

    def arguments(self) -> list[Any]:
        """What python/native/graph.cpp reads."""
        positions = {source: position for position, source in enumerate(self.sources)}
        flat: list[Any] = [len(self.nodes)]
        for source, node in zip(self.sources, self.nodes, strict=True):
            flat += [node.op, len(node.inputs), *(positions[n] for n in node.inputs)]
            if _is_describable(source):
                value = value_of(source)
                flat += [value.dim(), *_shape(source), value.dim(), *map(hint, value.stride())]
                gpu = value.device.index if value.is_cuda else None
                flat += [str(value.dtype).removeprefix("torch."), gpu]
            else:
                flat += [0, 0, "", None]
            flat += [any(user.op == "output" for user in source.users), node.axis]
            flat += [hint(node.start), hint(node.count)]
            bounds = hint(node.lower), hint(node.upper)
            flat += [*map(float, (node.factor, node.offset, *bounds)), source.name]
            flat.append(_mps.holds(value_of(source)))
        return flat
