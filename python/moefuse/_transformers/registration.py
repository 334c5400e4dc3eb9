"""Makes `experts_implementation="moefuse"` known to Transformers, without importing it."""

from types import ModuleType
from typing import Any

from moefuse._imports import after_import

# Quantised models have a registry of their own.
_REGISTRIES = {
    "transformers.integrations.moe": "ALL_EXPERTS_FUNCTIONS",
    "transformers.integrations.finegrained_fp8": "ALL_FP8_EXPERTS_FUNCTIONS",
}


def register_with_transformers() -> None:
    for name in _REGISTRIES:
        after_import(name, _register)


def _experts_forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    from moefuse._transformers.experts import experts_implementation

    return experts_implementation(module, hidden_states, top_k_index, top_k_weights)


def _register(module: ModuleType) -> None:
    # Transformers 4 has no registries, and must still import.
    registry = getattr(module, _REGISTRIES[module.__name__], None)
    if registry is not None:
        registry.register("moefuse", _experts_forward)
