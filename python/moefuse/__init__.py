"""The Mixture-of-Experts layer of open models as one fused operation."""

import importlib
from typing import TYPE_CHECKING

from moefuse._nvrtc import use_packaged_nvrtc
from moefuse._registration import register_with_transformers

__all__ = [
    "Activation",
    "Experts",
    "Layer",
    "Routing",
    "experts_of",
    "fusion_counts",
    "patch",
    "route",
]

use_packaged_nvrtc()
register_with_transformers()

if TYPE_CHECKING:
    from moefuse._counts import fusion_counts
    from moefuse._layer import Experts, Layer, route
    from moefuse._patch import patch
    from moefuse._ranks import experts_of
    from moefuse._spec import Activation, Routing
else:
    # Loaded on first use: tvm-ffi imports PyTorch wherever it is installed, and the `moefuse`
    # command, which starts from this package, should not wait seconds for that.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
        homes = {"experts_of": "_ranks", "fusion_counts": "_counts", "patch": "_patch"}
        home = homes.get(name, "_layer")
        globals()[name] = getattr(importlib.import_module(f"moefuse.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
