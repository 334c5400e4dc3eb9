"""The Mixture-of-Experts layer of open models as one fused operation."""

import importlib
from typing import TYPE_CHECKING

from moefuse._nvrtc import use_packaged_nvrtc

__all__ = ["Activation", "Experts", "Layer", "Routing", "fusion_counts", "route"]

use_packaged_nvrtc()

if TYPE_CHECKING:
    from moefuse._counts import fusion_counts
    from moefuse._layer import Experts, Layer, route
    from moefuse._spec import Activation, Routing
else:
    # Loaded on first use: tvm-ffi imports PyTorch wherever it is installed, and the `moefuse`
    # command, which starts from this package, should not wait seconds for that.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
        module = "moefuse._counts" if name == "fusion_counts" else "moefuse._layer"
        globals()[name] = getattr(importlib.import_module(module), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
