"""Every use of PyTorch's private interfaces, each with the gain that earns it its place.

This imports nothing of moefuse, and PyTorch's compiler only when that is in use. Of CPython,
python/native/pytorch/cpython.h declares all that C++ uses, and that is its stable ABI.

The exception is what every subclass of `nn.Module` has: its dicts of parameters, buffers and
children, which `_transformers` reads in place because `getattr` is far slower and would evaluate
parametrisations, and `_apply`, the only way for `nn.MoE` to keep `.to()` from casting its codes.
"""

import ctypes
import sys
from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals

# Skips the Python kernel for autograd, which costs 15 us even when it has nothing to record.
below_autograd = torch._C._AutoDispatchBelowAutograd


def may_have_tangents() -> bool:
    """Saves asking each tensor of each call with `unpack_dual`, at 0.4 us a tensor."""
    return forward_ad._current_level >= 0


def aten_backend(compile_forward: Callable[..., Any], compile_backward: Callable[..., Any]) -> Any:
    """A back end that gets functional ATen graphs. PyTorch's manual gives no other way."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=compile_backward,
        keep_inference_input_mutations=False,
    )


def evaluate(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """A symbolic size, computed from FX proxies. Without it, each T would be compiled anew."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, dict(symbols), expression)


def symmetric_memory() -> Any:
    """Buffers that the GPUs of a group can all address. It has no public name."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory


def shortcut_parts() -> dict[str, Any]:
    """For python/native/pytorch/shortcut.cpp. A part that a release lacks is None."""

    def private(*path: str) -> Any:
        root: Any = torch._C
        return reduce(lambda owner, name: getattr(owner, name, None), path, root)

    is_key_included = private("_dispatch_tls_is_dispatch_key_included")
    return {
        # Inductor's code allocates with these, which skip the dispatcher and take half as long.
        "empty_strided_cpu": private("_dynamo", "guards", "_empty_strided_cpu"),
        "empty_strided_cuda": private("_dynamo", "guards", "_empty_strided_cuda"),
        "current_device": private("_cuda_getDevice"),
        # The public forms of the rest are Python functions, and together cost as much as a launch.
        "increment_version": private("_increment_version"),
        # Each is followed by what it returns while nothing traces a call, or follows its tangents.
        "observers": (
            *(private("_is_tracing"), False),
            *(private("_len_torch_dispatch_stack"), 0),
            *(partial(getattr, forward_ad, "_current_level"), -1),
        ),
        # A tracer that runs before the dispatcher has a function mode, which is quicker to find.
        "has_function_mode": private("_is_torch_function_mode_enabled"),
        "traces_before_dispatch": partial(is_key_included, private("DispatchKey", "PreDispatch")),
    }


def allocator_functions() -> list[int] | None:
    """For python/native/pytorch/scratch.cpp, or None if this build has no such functions.

    They are from AOTInductor's C interface. Unlike `torch.empty` they need no GIL, and never launch
    the kernel that fills new memory in deterministic mode.
    """
    if torch.version.cuda is None:
        return None
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
    names = ["create_cuda_guard", "delete_cuda_guard"]
    names += ["cuda_caching_allocator_raw_alloc", "cuda_caching_allocator_raw_delete"]
    functions = [getattr(library, f"aoti_torch_{name}", None) for name in names]
    if None in functions:
        return None
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions if function]


# For patched Transformers modules. None of these has a public counterpart.


def is_dispatch_observed() -> bool:
    """Whether a mode, tracer, transform, autocast or the profiler wants to see each operator."""
    core: Any = torch._C
    return bool(
        core._len_torch_dispatch_stack()
        or core._is_torch_function_mode_enabled()
        or core._is_tracing()
        or core._are_functorch_transforms_active()
        or core._is_any_autocast_enabled()
        or core._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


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
    """Dynamo can hand a function a module's id, which is its address, but not the module."""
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
