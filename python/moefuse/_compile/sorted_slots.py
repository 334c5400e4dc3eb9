"""Shows the planner experts whose slots are sorted by expert, as in Transformers' `grouped_mm`.

Between the sort and its undoing, every step treats each row by itself. The same steps on unsorted
rows give the same result, and that is the spelling which the planner knows. It would gather a
matrix for each slot, so it is only ever planned: a graph keeps it where it fuses, and nowhere else.
"""

import operator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import fx

from moefuse._compile.view import hint

aten = torch.ops.aten

_PRODUCTS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_SORTS = (aten.sort.default, aten.sort.stable)
_CASTS = (aten._to_copy.default, aten.clone.default)
_SLICES = {aten.split.Tensor: 2, aten.split_with_sizes.default: 2, aten.slice.Tensor: 1}
_WITH_CONSTANTS = (
    aten.floor_divide.default,
    aten.histc.default,
    aten.ge.Scalar,
    aten.clamp.default,
)
_EXACT_FOR_IDS = (torch.int32, torch.int64, torch.float32)


class Role(Enum):
    """What a value that depends on the sort is. The first seven are in its order."""

    ORDER = auto()  # Each row's slot.
    TOKENS = auto()  # Each row's token.
    IDS = auto()  # Each row's expert.
    CLAMPED_IDS = auto()
    UNUSED = auto()  # Whether a row's id is beyond the experts, which the library skips too.
    ROWS = auto()
    PARTS = auto()  # Of a split of rows.
    SORT = auto()
    COUNTS = auto()
    ENDS = auto()
    BLANK = auto()  # Memory in which the sort is undone.
    INVERSE_SORT = auto()
    INVERSE = auto()  # Each slot's row.
    RESULT = auto()  # Rows that are back in the order of the slots.


@dataclass
class Unsorted:
    """One sort that has been taken out of a graph."""

    sort: str
    # The products and the halves, which must all come to lie in one group.
    nodes: list[fx.Node] = field(default_factory=list)
    # Alternate columns were shown as halves, which the group has to undo.
    interleaved: bool = False


def unsort(graph: fx.Graph, keep: set[str]) -> list[Unsorted]:
    """Takes out every sort of slots by expert, but for those that `keep` names."""
    done = []
    for sort in [node for node in graph.nodes if node.target in _SORTS and node.name not in keep]:
        roles = _Roles(sort)
        if roles.are_known:
            done.append(_Rewriter(sort, roles).run())
    return done


def _value(node: Any) -> Any:
    return node.meta.get("val")


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def _is_rising(sort: fx.Node) -> bool:
    return _value(sort.args[0]).dim() == 1 and not _argument(sort, 2, "descending")


class _Roles:
    """Follows the sort through the graph. Any use of it that is not known here rules it out."""

    def __init__(self, sort: fx.Node) -> None:
        self.of = {sort: Role.SORT}
        self._ids: Any = sort.args[0]
        # E, as each step has it.
        self._experts: set[int] = set()
        self.are_known = (
            _is_rising(sort)
            and _value(self._ids).dtype in (torch.int32, torch.int64)
            and self._follow(sort)
            and len(self._experts) == 1
            and [*self.of.values()].count(Role.RESULT) == 1
        )

    def _follow(self, sort: fx.Node) -> bool:
        waiting = set(sort.users)
        while waiting:
            node = min(waiting)
            waiting.remove(node)
            role = self._role_of(node) if node.op == "call_function" else None
            if role is None:
                return False
            self.of[node] = role
            if role is not Role.RESULT:
                waiting.update(node.users)
        return True

    def _role_of(self, node: fx.Node) -> Role | None:
        first = self._get(node.args[0]) if node.args else None
        if node.target is operator.getitem:
            parts = {Role.SORT: (Role.IDS, Role.ORDER), Role.INVERSE_SORT: (None, Role.INVERSE)}
            which: Any = node.args[1]
            return Role.ROWS if first is Role.PARTS else first and parts[first][which]
        if node.target is aten.index.Tensor:
            return self._of_lookup(node, first)
        if node.target is aten.empty_like.default:
            return Role.BLANK if first in (Role.ORDER, Role.ROWS) else None
        if node.target is aten.index_copy.default:
            sources = [*map(self._get, node.args)]
            undoes = sources == [Role.BLANK, None, Role.ORDER, Role.ROWS] and node.args[1] == 0
            return Role.RESULT if undoes else None
        if first is Role.ROWS or Role.ROWS in map(self._get, node.all_input_nodes):
            return self._of_rows(node, first)
        return self._of_bookkeeping(node, first)

    def _get(self, argument: Any) -> Role | None:
        return self.of.get(argument) if isinstance(argument, fx.Node) else None

    def _of_lookup(self, node: fx.Node, table: Role | None) -> Role | None:
        source, indices = node.args
        assert isinstance(indices, list | tuple)
        index = self._get(indices[0]) if len(indices) == 1 else None
        if table is not None:
            return Role.RESULT if (table, index) == (Role.ROWS, Role.INVERSE) else None
        rows, slots = hint(_value(source).shape[0]), hint(_value(self._ids).shape[0])
        if index is Role.ORDER and rows == slots:
            return Role.IDS if source is self._ids else Role.ROWS
        if index is Role.TOKENS and _value(source).dim() == 2:
            divide: Any = indices[0]
            return Role.ROWS if rows * hint(divide.args[1]) == slots else None
        if index in (Role.IDS, Role.CLAMPED_IDS):
            self._experts.add(rows)
            return Role.ROWS
        return None

    def _of_rows(self, node: fx.Node, first: Role | None) -> Role | None:
        tensors = [n for n in node.all_input_nodes if isinstance(_value(n), torch.Tensor)]
        roles = [self._get(tensor) for tensor in tensors]
        rank = _value(tensors[0]).dim()
        if str(node.target) in _PRODUCTS:
            if roles != [Role.ROWS, None, Role.ENDS] or _value(tensors[1]).dim() != 3:
                return None
            self._experts.add(hint(_value(tensors[1]).shape[0]))
            return Role.ROWS
        if node.target is aten.masked_fill.Scalar and roles == [Role.ROWS, Role.UNUSED]:
            return Role.ROWS if node.args[2] == 0 and _value(tensors[1]).dim() == rank else None
        if any(role is not Role.ROWS for role in roles):
            return None
        if node.target in _SLICES:
            is_along_rows = _argument(node, _SLICES[node.target], "dim", 0) % rank > 0
            kind = Role.ROWS if node.target is aten.slice.Tensor else Role.PARTS
            return kind if is_along_rows else None
        if node.target is aten.unsqueeze.default:
            return Role.ROWS if node.args[1] in (-1, rank) else None
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        has_one_rank = all(_value(tensor).dim() == rank for tensor in tensors)
        return Role.ROWS if (is_pointwise or node.target in _CASTS) and has_one_rank else None

    def _of_bookkeeping(self, node: fx.Node, first: Role | None) -> Role | None:
        target = node.target
        rest: list[Any] = [
            *(map(_fixed, node.args[1:]) if target in _WITH_CONSTANTS else node.args[1:])
        ]
        if first is Role.ORDER:
            if target is aten.floor_divide.default and isinstance(rest[0], int):
                return Role.TOKENS
            return Role.INVERSE_SORT if target in _SORTS and _is_rising(node) else None
        if first is Role.BLANK and target is aten.index_put.default and len(rest) == 2:
            sizes = {hint(_value(n).shape[0]) for n in (node, rest[1]) if _value(n).dim()}
            counts_up = rest[1].target is aten.arange.default and len(sizes) == 1
            is_by_order = [*map(self._get, rest[0])] == [Role.ORDER]
            return Role.INVERSE if counts_up and is_by_order else None
        if first is Role.COUNTS and target is aten.cumsum.default:
            return Role.ENDS
        if first is Role.UNUSED and target is aten.unsqueeze.default and rest[0] in (-1, 1):
            return Role.UNUSED
        return self._of_ids(node, rest) if first is Role.IDS else None

    def _of_ids(self, node: fx.Node, rest: list[Any]) -> Role | None:
        if any(isinstance(argument, fx.Node) for argument in rest):
            return None
        if node.target in _CASTS and _value(node).dtype in _EXACT_FOR_IDS:
            return Role.IDS
        if node.target is aten.histc.default and len(rest) == 3 and rest[1:] == [0, rest[0] - 1]:
            self._experts.add(rest[0])
            return Role.COUNTS
        if node.target is aten.ge.Scalar:
            self._experts.add(rest[0])
            return Role.UNUSED
        if node.target is aten.clamp.default and len(rest) == 2 and not rest[0] and rest[1]:
            self._experts.add(rest[1] + 1)
            return Role.CLAMPED_IDS
        return None


def _fixed(argument: Any) -> Any:
    """A symbolic E or k as a number. PyTorch then compiles again if it changes."""
    is_size = isinstance(argument, fx.Node) and isinstance(_value(argument), torch.SymInt)
    return int(_value(argument)) if is_size and hint(argument) is not None else argument


class _Rewriter:
    def __init__(self, sort: fx.Node, roles: _Roles) -> None:
        self._graph = sort.graph
        self._roles = roles.of
        self._ids: Any = sort.args[0]
        self._result = Unsorted(sort.name)

    def run(self) -> Unsorted:
        for node, role in self._roles.items():
            if role in (Role.ROWS, Role.RESULT):
                with self._graph.inserting_before(node):
                    new = self._unsorted(node)
                if new is not None:
                    node.replace_all_uses_with(new)
                    self._graph.erase_node(node)
        return self._result

    def _unsorted(self, node: fx.Node) -> fx.Node | None:
        """None for a step that stays as it is."""
        arguments: Any = node.args
        if str(node.target) in _PRODUCTS:
            return self._product(*arguments[:2])
        if node.target is aten.masked_fill.Scalar and self._roles.get(arguments[1]) is Role.UNUSED:
            return node.all_input_nodes[0]
        if node.target is aten.slice.Tensor and _argument(node, 4, "step") == 2:
            return self._half(node)
        if node.target is aten.index_copy.default:
            return node.all_input_nodes[-1]
        if node.target is not aten.index.Tensor:
            return None
        table, (index,) = arguments
        if self._roles[index] is Role.TOKENS:
            return self._repeated(table, index.args[1])
        if self._roles[index] in (Role.IDS, Role.CLAMPED_IDS):
            return self._call(aten.index.Tensor, table, [self._ids])
        return node.all_input_nodes[0]

    def _repeated(self, tokens: fx.Node, top_k: Any) -> fx.Node:
        slots = self._call(aten.unsqueeze.default, tokens, 1)
        slots = self._call(aten.expand.default, slots, [-1, top_k, -1])
        slots = self._call(aten.clone.default, slots, memory_format=torch.contiguous_format)
        return self._call(aten.view.default, slots, [-1, int(_value(tokens).shape[1])])

    def _product(self, rows: fx.Node, right: fx.Node) -> fx.Node:
        swaps = right.target is aten.transpose.int and {*right.args[1:]} in ({-2, -1}, {1, 2})
        matrices: Any = right.args[0] if swaps else self._call(aten.transpose.int, right, 1, 2)
        if not swaps and _value(right).is_contiguous():
            # The planner knows no transposed weights, which the operator takes all the same.
            matrices.meta["val"] = _value(matrices).contiguous()
        chosen = self._call(aten.index.Tensor, matrices, [self._ids])
        product = self._call(aten.bmm.default, chosen, self._call(aten.unsqueeze.default, rows, -1))
        self._result.nodes.append(product)
        return self._call(aten.squeeze.dim, product, -1)

    def _half(self, node: fx.Node) -> fx.Node | None:
        arguments: Any = node.args
        rows, axis, start, end, _ = arguments
        width = int(_value(rows).shape[axis])
        # Halves beside alternate columns could not be told from them.
        is_alone = all(
            _argument(user, 4, "step") == 2 or user in self._result.nodes for user in rows.users
        )
        if start not in (0, 1) or not isinstance(end, int) or end < width or not is_alone:
            return None
        self._result.interleaved = True
        half = width // 2
        self._result.nodes.append(
            self._call(aten.slice.Tensor, rows, axis, start * half, (start + 1) * half)
        )
        return self._result.nodes[-1]

    def _call(self, target: Any, *arguments: Any, **named: Any) -> fx.Node:
        node = self._graph.call_function(target, arguments, named)
        node.meta["val"] = target(*fx.map_arg(arguments, _value), **named)
        return node
