"""Makes `moefuse::moe` and `moefuse::route` known to PyTorch.

This may run while tvm-ffi is importing PyTorch, so the operators' code is loaded on first use.
"""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from moefuse._torch import OLDEST_PYTORCH

if torch.__version__ < OLDEST_PYTORCH:
    raise ImportError(
        f"moefuse's operator needs PyTorch {OLDEST_PYTORCH} or later, got {torch.__version__}. "
        "Layer and Experts work without it"
    )

# `names` has a word for each of `tensors`, and `spec` comes from `describe`.
_ARGUMENTS = "Tensor x, Tensor[] tensors, str names, str spec"
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order

# `torch.library.custom_op` would add checks to each call that `torch.library.opcheck` makes once.
_library = torch.library.Library("moefuse", "FRAGMENT")


def _deferred(module: str, name: str) -> Callable[..., Any]:
    load = cache(lambda: getattr(importlib.import_module(f"moefuse._torch.{module}"), name))
    return lambda *arguments, **named: load()(*arguments, **named)


def _register(name: str, signature: str) -> Any:
    _library.define(name + signature, tags=_TAGS)
    operator = getattr(torch.ops.moefuse, name).default
    autocast = _deferred("forward", "under_autocast")
    _library.impl(name, _deferred("forward", f"run_{name}"), "CompositeExplicitAutograd")
    _library.impl(name, lambda *arguments: autocast(operator, *arguments), "AutocastCUDA")
    torch.library.register_fake(operator, _deferred("forward", f"fake_{name}"), lib=_library)
    torch.library.register_autograd(
        operator,
        _deferred("backward", f"of_{name}"),
        setup_context=_deferred("backward", f"remember_{name}"),
        lib=_library,
    )
    return operator


# It returns y, then ids and weights with `record`, then counts with `count`. An output that nobody
# reads would cost a tenth of the call.
MOE = _register("moe", f"({_ARGUMENTS}, bool record, bool count) -> Tensor[]")
# It returns weights and then ids, as `torch.topk` does.
ROUTE = _register("route", f"({_ARGUMENTS}) -> Tensor[]")
