"""The private interfaces that patched modules need. None has a public counterpart."""

import ctypes
import sys
from typing import Any

import torch
from torch.nn.modules import module as module_globals


def has_hooks(module: Any, but_forward: bool) -> bool:
    """Without asking, every child must be called: four launches or more in place of one."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return not but_forward and len(module._forward_hooks) > 0


def forward_hooks(module: Any) -> list[Any]:
    return list(module._forward_hooks.values())


def has_global_hooks() -> bool:
    return bool(
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def transformers_is_collecting() -> bool:
    """Whether this call asked for `output_...`. Saves two launches where it did not."""
    return bool(sys.modules["transformers.utils.output_capturing"]._active_collector.get())


def object_with_id(identity: int) -> Any:
    """Dynamo can hand a function a live module's id, but not the module."""
    return ctypes.cast(identity, ctypes.py_object).value


# A checkpoint does not tell its function which call it is recomputing. These do.


def running_node() -> Any:
    """The autograd node whose backward pass this thread is in, or None."""
    return torch._C._current_autograd_node()


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def is_in_function_forward() -> bool:
    """`autograd.Function`, and so a reentrant checkpoint, turns off both modes of autograd."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base
