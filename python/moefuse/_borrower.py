"""How Layer and Experts hold their weights: through moves of the storage, copies and pickles."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import tvm_ffi

from moefuse._native import native
from moefuse._portable import Portable
from moefuse._tensors import borrow
from moefuse._unseen import check_inputs, note_writes

_is_unowned = ContextVar("is_unowned", default=False)
_REMADE = {
    "_call",
    "_is_owner",
    "_members",
    "_parameters",
    "_route",
    "_shortcut",
    "_spec",
    "_top_k",
    "_watched",
}


@contextmanager
def unowned() -> Iterator[None]:
    """What is made inside keeps no tensor alive, and leaves all care of PyTorch to its caller."""
    token = _is_unowned.set(True)
    try:
        yield
    finally:
        _is_unowned.reset(token)


def lend(name: str, tensor: Any) -> tvm_ffi.Tensor | None:
    """A weight as the library takes it."""
    if _is_pytorch(tensor):
        _require_storage(name, tensor)
    view = borrow(name, tensor)
    if view is not None and _is_unowned.get():
        view = native.unowned_view(name, view)
    return view


class Borrower:
    """The library keeps addresses. This makes its object anew when one of them has changed."""

    # The constructor's, by name.
    _arguments: dict[str, Any]
    # Those of them that were parameters, as they were given.
    _parameters: Mapping[str, Any] = MappingProxyType({})
    _is_owner = True
    _watched: tuple[tuple[Any, int], ...] = ()

    def _make(self, **arguments: Any) -> None:
        """Makes the library's object, and ends with `_bind`."""
        raise NotImplementedError

    def _borrow(self, arguments: dict[str, Any]) -> None:
        self._make(**self._hold(arguments))

    def _hold(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # A detached tensor holds the storage itself. A parameter lets go of it when its `data` is
        # replaced, as `Module.to` does.
        held = {name: v.detach() if _is_pytorch(v) else v for name, v in arguments.items()}
        self._is_owner = not _is_unowned.get()
        self._arguments = held if self._is_owner else {}
        kind = getattr(sys.modules.get("torch.nn"), "Parameter", ())
        self._parameters = {
            n: arguments[n] for n in self._arguments if isinstance(arguments[n], kind)
        }
        return held

    def _bind(self, call: Callable[..., None]) -> None:
        self._call = call
        self._watched = tuple((tensor, tensor.data_ptr()) for tensor in self._pytorch_tensors())
        # For python/native/pytorch/shortcut.cpp. A handle of 0 says that a call needs Python.
        handle = call.__chandle__() if isinstance(call, tvm_ffi.Function) else 0
        self._shortcut = (handle, call, *(part for pair in self._watched for part in pair))

    def _begin_call(self, inputs: list[Any], outputs: list[Any]) -> None:
        if self._is_owner:
            check_inputs(inputs, depth=2)
            self._follow()
            note_writes(outputs)

    def _follow(self) -> None:
        if any(tensor.data_ptr() != address for tensor, address in self._watched):
            self._make(**self._arguments)

    def _pytorch_tensors(self) -> Iterator[Any]:
        for value in vars(self).get("_arguments", {}).values():
            if isinstance(value, Borrower):
                yield from value._pytorch_tensors()
            elif _is_pytorch(value):
                yield value

    def __getstate__(self) -> dict[str, Any]:
        """The arguments, and any attributes of the user's. The library's object is made anew."""
        # A copy of a model then borrows from that copy's parameters.
        given = {
            name: p for name, p in self._parameters.items() if _is_view(p, self._arguments[name])
        }
        arguments = {name: Portable(value) for name, value in (self._arguments | given).items()}
        kept = {name: value for name, value in vars(self).items() if name not in _REMADE}
        return kept | {"_arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._borrow({name: Portable.open(value) for name, value in state["_arguments"].items()})


def _is_view(tensor: Any, other: Any) -> bool:
    return bool(
        tensor.device == other.device and tensor.dtype == other.dtype and tensor.is_set_to(other)
    )


def _is_pytorch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _require_storage(name: str, tensor: Any) -> None:
    """FSDP and offloading free a tensor's storage and leave its shape."""
    if tensor.layout is not sys.modules["torch"].strided or tensor.numel() == 0:
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    needed, held = (last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if held < needed:
        raise ValueError(
            f"{name}: expected a storage of {needed} bytes, got one that was cut to {held}"
        )
