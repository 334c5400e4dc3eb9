"""Keeps T dynamic in an FX graph, while the numbers that a spec is made of become constants."""

from typing import Any

import torch
from torch import fx

from moefuse._torch import private


def fix_floats(module: fx.GraphModule) -> None:
    """With `dynamic=True`, Dynamo passes Python floats in as tensors, the routed scale among them.

    This puts their values back, behind guards.
    """
    for node in list(module.graph.nodes):
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymFloat) and value.node.hint is not None:
            for user in list(node.users):
                _replace_input(user, node, float(value))
            if node.op != "placeholder":
                module.graph.erase_node(node)
    module.recompile()


def _replace_input(user: fx.Node, old: fx.Node, new: Any) -> None:
    user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: new if n is old else n)


class Sizes:
    """Computes sizes from the graph's symbolic arguments, and so from no tensor."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        tracer = fx.proxy.GraphAppendingTracer(graph)
        self._symbols = {
            node.meta["val"].node.expr: fx.Proxy(node, tracer)
            for node in graph.find_nodes(op="placeholder")
            if isinstance(node.meta.get("val"), torch.SymInt)
        }

    def knows(self, size: Any) -> bool:
        return isinstance(size, int) or size.node.expr.free_symbols <= self._symbols.keys()

    def build(self, size: Any) -> Any:
        """An int, or a new node at the graph's insertion point."""
        if isinstance(size, int) or size.node.expr.is_number or not self.knows(size):
            return int(size)
        proxy = private.evaluate(size.node.expr, self._symbols)
        proxy.node.meta["val"] = size
        return proxy.node

    def detach_from_tensors(self) -> None:
        """Asking a tensor for its size would count as reading it."""
        for node in self._graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
            if self.knows(node.meta["val"]):
                with self._graph.inserting_before(node):
                    size = self.build(node.meta["val"])
                for user in list(node.users):
                    _replace_input(user, node, size)
                self._graph.erase_node(node)
