"""Keeps a layer on the tensors that its module has now."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from moefuse._engines.weights import Tensors
from moefuse._layer import unowned

Built = TypeVar("Built")


class Binding(Generic[Built]):
    """`binding(tensors)` is `build(tensors)`, built again whenever one of them lies elsewhere.

    Call it in each forward pass, and never while weights load. A reload works on temporary tensors
    and then copies them into the old storage, so a layer that borrowed them there would go stale.
    A first pass also runs outside the memory pool that a sleeping engine discards.
    """

    def __init__(self, build: Callable[[Tensors], Built]) -> None:
        self._build = build
        self._places: list[Any] | None = None
        self._built: Built

    def __call__(self, tensors: Tensors) -> Built:
        places = [
            None if t is None else (t.data_ptr(), t.shape, t.stride(), t.dtype)
            for t in tensors.values()
        ]
        if places != self._places:
            # Weights that the engine has replaced must not live on here.
            with unowned():
                self._built = self._build(tensors)
            self._places = places
        return self._built
