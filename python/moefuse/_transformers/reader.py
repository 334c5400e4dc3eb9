"""Reads a module's tensors at each call, and checks that the operator can still stand in for it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from moefuse._torch import private
from moefuse._transformers.layout import inside, tensor_at

# How the reason ends if a child has to be called.
ATTACHED = "has been replaced, or has a hook or a parametrisation"

# Attributes that repeat the tensors' shapes, or that each call reads.
_NO_OPTION = re.compile(
    r"_.*|training|top_k|.*experts|.*_features|(hidden|intermediate|expert|input)_(dim|size)"
)
_PLAIN = (torch.nn.Parameter, torch.Tensor)


@dataclass(frozen=True)
class Reader:
    """What a module was when it was probed. It holds no tensors and no modules."""

    kind: type[torch.nn.Module]
    # The class whose `forward` it is to have.
    front: Any
    options: tuple[tuple[str, Any], ...]
    # Each tensor's name, and the operator's name for it.
    operands: tuple[tuple[str, str], ...]
    # Such as the bias of a `Linear` that has none.
    absent: tuple[str, ...]
    children: tuple[tuple[str, "Reader"], ...]
    # Whether the caller takes care of its forward hooks.
    may_be_watched: bool = False

    @classmethod
    def of(cls, module: Any, operands: dict[str, str], left: Collection[str] = ()) -> "Reader":
        """`module` is bare. The children that are `left` are for PyTorch to run."""
        for name in operands:
            tensor_at(module, name)
        held = (name for name, _ in module.named_buffers(remove_duplicate=False))
        unused = [n for n in held if n not in operands and n.partition(".")[0] not in left]
        if unused:
            raise ValueError(f"it has a tensor that the layer has no use for: {min(unused)}")
        return cls(
            type(module),
            type(module),
            tuple(option for option in vars(module).items() if _is_option(*option)),
            tuple((name, operand) for name, operand in operands.items() if "." not in name),
            tuple(name for name, tensor in module._buffers.items() if tensor is None),
            tuple(
                (name, cls.of(child, inside(name, operands)))
                for name, child in module.named_children()
                if name not in left
            ),
        )

    def read(self, module: Any, into: dict[str, Any], is_called: bool = True) -> str:
        """Puts the tensors `into` a dict. Returns why the operator cannot stand in, or "".

        The module that `is_called` is in its `forward`, so whatever is attached to it has run.
        """
        for name, value in self.options:
            if getattr(module, name, None) != value and not _is_incomparable(value):
                return f"its {name} has changed; call moefuse.patch again"
        parameters = module._parameters
        for name in self.absent:
            if name not in parameters or parameters[name] is not None:
                return f"it has been given a {name}"
        for name, operand in self.operands:
            tensor = parameters.get(name)
            if tensor is None:
                tensor = _other_tensor(module, name, may_compute=is_called)
            if type(tensor) not in _PLAIN and not _stands_for_plain(tensor):
                fault = f"is a {type(tensor).__name__}" if is_called else ATTACHED
                return f"its {name} {fault}"
            into[operand] = tensor
        for name, reader in self.children:
            child = module._modules.get(name)
            if child is None and not reader.operands and not reader.children:
                # Transformers' code could not run at all.
                continue
            if (
                not isinstance(child, reader.kind)
                or type(child).forward is not reader.front.forward
                or private.has_hooks(child, reader.may_be_watched)
                or ("forward" in child.__dict__ and not _adds_nothing(child))
            ):
                return f"its {name} {ATTACHED}"
            if reason := reader.read(child, into, False):
                return reason
        return ""


def _is_option(name: str, value: Any) -> bool:
    is_constant = value is None or isinstance(value, bool | int | float | str)
    return (is_constant or callable(value)) and not _NO_OPTION.fullmatch(name)


def _is_incomparable(value: Any) -> bool:
    """Dynamo finds a `partial`, such as the one in Transformers' GELU, unequal to itself."""
    return isinstance(value, partial) and torch.compiler.is_compiling()


def _other_tensor(module: Any, name: str, may_compute: bool) -> Any:
    """A buffer, an attribute such as pruning sets, or a parametrisation's value."""
    if name in module._buffers:
        return module._buffers[name]
    # `getattr` with a default would make Dynamo evaluate it outside the graph.
    if may_compute and name in module._modules.get("parametrizations", ()):
        return getattr(module, name)
    return module.__dict__.get(name)


def _stands_for_plain(tensor: Any) -> bool:
    """Tracers have subclasses of their own. Sharded and quantised ones wrap other tensors."""
    return isinstance(tensor, torch.Tensor) and not hasattr(tensor, "__tensor_flatten__")


def _adds_nothing(module: Any) -> bool:
    """Whether the attribute `forward` only calls the method, and leaves the weights in place."""
    forward = module.__dict__["forward"]
    hook = module.__dict__.get("_hf_hook")
    # With a `device_map`, Accelerate hooks every module, and the block's hook has moved the input.
    if type(hook).__name__ == "AlignDevicesHook" and not hook.offload:
        is_accelerates = getattr(getattr(forward, "func", None), "__name__", "") == "new_forward"
        forward = module._old_forward if is_accelerates else forward
    return forward is None or getattr(forward, "__func__", None) is type(module).forward
