"""Every use of PyTorch's private interfaces, each with the gain that earns it its place.

This imports nothing of moefuse, and PyTorch's compiler only when that is in use.
"""

from collections.abc import Callable, Mapping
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
