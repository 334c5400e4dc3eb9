"""Changes a module's class, and nothing else, so its names, tensors and hooks stay as they are.

An attribute `forward` would not do: it binds one object, which a shallow copy then goes on calling,
and its cycle keeps the weights of a deleted model until the collector runs.
"""

import warnings
from functools import cache
from types import MethodType
from typing import Any

import torch

# Parametrisations and FSDP2 also give a module a subclass, which they expect to stay outermost.
_OUTER_CLASSES = ("torch.nn.utils.parametrize", "torch.distributed")


class Fused(torch.nn.Module):
    """The base of each front: a class whose `forward` goes before that of Transformers' class."""

    # See `tapes`.
    moefuse_recordings: Any = None
    moefuse_replays: Any = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find the class by name.
        module: Any = self
        return _new_fused, _below_outer_classes(type(self)).__bases__, module.__getstate__()


def own_class(module: Any) -> Any:
    """The class that Transformers gave it."""
    kind = _below_outer_classes(type(module))
    return kind.__bases__[1] if issubclass(kind, Fused) else kind


def has_foreign_forward(module: Any) -> bool:
    """Whether an attribute hides the class's method. Accelerate's goes on to call it."""
    own = vars(module)
    forward = own.get("_old_forward", own.get("forward"))
    return forward is not None and forward != MethodType(type(module).forward, module)


def take_over(module: Any, front: type, plan: Any) -> None:
    _change_class(module, _fused_class(front, own_class(module)))
    module.moefuse = plan


def give_back(module: Any) -> None:
    _change_class(module, own_class(module))
    vars(module).pop("moefuse", None)


def warn_of_handing_back(module: Any, reason: object) -> None:
    if not torch.compiler.is_compiling():
        name = own_class(module).__name__
        warnings.warn(f"moefuse hands a {name} back to Transformers: {reason}", stacklevel=1)


def _change_class(module: Any, kind: Any) -> None:
    is_hidden = has_foreign_forward(module)
    module.__class__ = _rebased(type(module), _below_outer_classes(type(module)), kind)
    if is_hidden:
        return
    # Accelerate keeps the bound method here, and leaves it in `forward` when its hook is removed.
    if "_old_forward" in vars(module):
        module._old_forward = MethodType(kind.forward, module)
    else:
        vars(module).pop("forward", None)


def _below_outer_classes(kind: type) -> type:
    return next(base for base in kind.__mro__ if not base.__module__.startswith(_OUTER_CLASSES))


def _rebased(kind: type, old: type, new: type) -> type:
    """`kind`, made again with `new` in the place of `old`."""
    if kind is old:
        return new
    if old is new or not issubclass(kind, old):
        return kind
    bases = tuple(_rebased(base, old, new) for base in kind.__bases__)
    return type(kind.__name__.replace(old.__name__, new.__name__), bases, dict(vars(kind)))


@cache
def _fused_class(front: type, original: type) -> type:
    return type(f"Fused{original.__name__}", (front, original), {})


def _new_fused(front: type, original: type) -> object:
    return object.__new__(_fused_class(front, original))
