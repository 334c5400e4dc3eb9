"""The Mixture-of-Experts layer of open models as one fused operation."""

import importlib
from typing import TYPE_CHECKING

from moefuse._nvrtc import use_packaged_nvrtc
from moefuse._torch import register_with_pytorch
from moefuse._transformers.registration import register_with_transformers

# `nn` is left out, so that `import *` neither needs PyTorch's modules nor hides `torch.nn`.
__all__ = [
    "Activation",
    "Experts",
    "Layer",
    "Routing",
    "experts_of",
    "fusion_counts",
    "patch",
    "record_routing",
    "replay_routing",
    "route",
    "unpatch",
]

use_packaged_nvrtc()
register_with_pytorch()
register_with_transformers()

if TYPE_CHECKING:
    from moefuse import nn as nn
    from moefuse._counts import fusion_counts
    from moefuse._layer import Experts, Layer, route
    from moefuse._ranks import experts_of
    from moefuse._spec import Activation, Routing
    from moefuse._transformers.patch import patch, unpatch
    from moefuse._transformers.routes import record_routing, replay_routing
else:
    _HOMES = {
        "experts_of": "_ranks",
        "fusion_counts": "_counts",
        "patch": "_transformers.patch",
        "record_routing": "_transformers.routes",
        "replay_routing": "_transformers.routes",
        "unpatch": "_transformers.patch",
    }

    # Loaded on first use: tvm-ffi imports PyTorch wherever it is installed, and the `moefuse`
    # command, which starts from this package, should not wait seconds for that.
    def __getattr__(name: str) -> object:
        if name == "nn":
            return importlib.import_module("moefuse.nn")
        if name not in __all__:
            raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
        home = _HOMES.get(name, "_layer")
        globals()[name] = getattr(importlib.import_module(f"moefuse.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "nn"})
