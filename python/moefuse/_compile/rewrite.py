"""Plans a graph, and puts a call in the place of each group."""

import copy
import json
import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func  # type: ignore[import-untyped]
from torch import fx

from moefuse import _counts
from moefuse._compile.groups import FusedGroup
from moefuse._compile.sizes import Sizes, fix_floats
from moefuse._compile.sorted_slots import Unsorted, unsort
from moefuse._compile.view import AXIS_OPS, View, value_of
from moefuse._native import native
from moefuse._torch import private

_log = logging.getLogger("moefuse")


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    """Lowers to functional ATen ops, where most spellings of a step are one and the same."""
    fix_floats(module)
    return private.aten_backend(_fuse, _leave)(module, example_inputs)


def _leave(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    return make_boxed_func(module.forward)


def _fuse(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    Sizes(module.graph).detach_from_tensors()
    module.graph.eliminate_dead_code()
    graph, view, groups = _plan(module.graph)
    module.graph = graph
    sizes = Sizes(graph)
    for group in groups:
        _guard_spec(view, group)
    # All calls come first, so that one group's output is also replaced where another reads it.
    results = [pair for group in groups for pair in _insert_call(module, view, sizes, group)]
    for old, new in results:
        _replace(old, new)
    graph.eliminate_dead_code()
    module.recompile()
    return _leave(module, example_inputs)


def _plan(original: fx.Graph) -> tuple[fx.Graph, View, list[dict[str, Any]]]:
    """A copy of the graph, with its groups. Sorted slots stay sorted unless their experts fuse."""
    kept: set[str] = set()
    while True:
        graph = copy.deepcopy(original)
        regions = unsort(graph, kept)
        graph.eliminate_dead_code()
        view = View(graph)
        plan = native.make_plan(*view.arguments())
        for line in str(plan("explanation")).splitlines():
            _log.info(line)
        groups = json.loads(str(plan("groups")))
        unfused = {region.sort for region in regions if not _claim(region, view, groups)}
        if not unfused:
            return graph, view, groups
        _log.info("planning again, with the slots left sorted at %s", ", ".join(sorted(unfused)))
        _counts.discarded.update(group["pattern"] for group in groups)
        kept |= unfused


def _claim(region: Unsorted, view: View, groups: list[dict[str, Any]]) -> bool:
    """Whether one group has all of the region's nodes, whose layout it is then told."""
    for group in groups:
        if {view.sources[position] for position in group["nodes"]}.issuperset(region.nodes):
            group["interleaved"] = region.interleaved
            return group["pattern"] in ("layer", "experts")
    return False


def _guard_spec(view: View, group: dict[str, Any]) -> None:
    """Makes PyTorch compile again if a size that the match rests on changes. T is none of them."""
    for position in group["nodes"]:
        node = view.nodes[position]
        for bound in (node.lower, node.upper):
            if isinstance(bound, fx.Node):
                int(bound.meta["val"])
        if node.op not in AXIS_OPS:
            continue
        extent, *inner = value_of(node.inputs[0]).shape[node.axis :]
        count = node.count.meta["val"] if isinstance(node.count, fx.Node) else node.count
        takes_any_extent = group["pattern"] == "reduce" and node.op == "sum"
        for size in (*inner, node.start, count, 0 if takes_any_extent else extent):
            int(size)


def _insert_call(
    module: fx.GraphModule, view: View, sizes: Sizes, group: dict[str, Any]
) -> list[tuple[fx.Node, fx.Node]]:
    """Returns each of the group's outputs with the node that replaces it."""
    inputs = [view.sources[position] for position, _ in group["inputs"].values()]
    outputs = [view.sources[position] for position, _ in group["outputs"].values()]
    values = [value_of(output) for output in outputs]
    name = f"moefuse_{group['pattern']}_{group['position']}"
    module.add_submodule(name, FusedGroup(group, [value.dtype for value in values]))
    graph = module.graph
    with graph.inserting_before(view.sources[group["position"]]):
        shapes = [[sizes.build(size) for size in value.shape] for value in values]
        call = graph.call_module(name, (shapes, *inputs))
        return [
            (output, graph.call_function(operator.getitem, (call, index)))
            for index, output in enumerate(outputs)
        ]


def _replace(old: fx.Node, new: fx.Node) -> None:
    """Readers before `new` are the group's own nodes, which are about to go."""
    if isinstance(old.meta["val"], torch.Tensor):
        old.replace_all_uses_with(new, lambda user: user > new)
        return
    # A ranking is read through `[0]` and `[1]`. Unsorted values must follow the new ids' order.
    for part in list(old.users):
        if part.args[1] == 1:
            _replace(part, new)
        elif old.target is torch.ops.aten.topk.default and part > new:
            part.target, part.args = torch.ops.aten.gather.default, (old.args[0], -1, new)
