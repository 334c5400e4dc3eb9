"""The layer as a stateless PyTorch operator. docs/pytorch.md describes it."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from moefuse._imports import after_import

__all__ = ["OLDEST_PYTORCH", "ExpertsOptions", "Result", "describe", "moe", "output", "route"]

OLDEST_PYTORCH = "2.7"


def register_with_pytorch() -> None:
    """After `import moefuse`, a saved program that calls the operator can be loaded."""
    after_import("torch", _register)


def _register(torch: ModuleType) -> None:
    # The version is missing while PyTorch is itself being imported.
    if getattr(torch, "__version__", "0") >= OLDEST_PYTORCH:
        importlib.import_module("moefuse._torch.registration")


if TYPE_CHECKING:
    from moefuse._torch.operator import Result, moe, output, route
    from moefuse._torch.spec import ExpertsOptions, describe
else:
    # Loaded on first use, since this package is imported where PyTorch is not.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'moefuse._torch' has no attribute {name!r}")
        home = "spec" if name in ("ExpertsOptions", "describe") else "operator"
        globals()[name] = getattr(importlib.import_module(f"moefuse._torch.{home}"), name)
        return globals()[name]
