"""Every use of PyTorch's private interfaces, each with the gain that earns it its place.

This imports nothing of moefuse, and PyTorch's compiler only when that is in use. Of CPython,
python/native/cpython.h declares all that is used, and that is its stable ABI.
"""

import ctypes
from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad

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


def shortcut_parts() -> dict[str, Any]:
    """For python/native/shortcut.cpp. A part that a release lacks is None."""

    def private(*path: str) -> Any:
        return reduce(lambda owner, name: getattr(owner, name, None), path, torch._C)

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
            *(partial(is_key_included, private("DispatchKey", "PreDispatch")), False),
            *(partial(getattr, forward_ad, "_current_level"), -1),
        ),
    }


def allocator_functions() -> list[int] | None:
    """For python/native/scratch.cpp, or None if this build has no such functions.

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
