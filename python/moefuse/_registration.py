"""Makes `experts_implementation="moefuse"` known to Transformers, without importing it."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Quantised models have a registry of their own.
_REGISTRIES = {
    "transformers.integrations.moe": "ALL_EXPERTS_FUNCTIONS",
    "transformers.integrations.finegrained_fp8": "ALL_FP8_EXPERTS_FUNCTIONS",
}


def register_with_transformers() -> None:
    """Now, where it is imported already, and otherwise as soon as it is."""
    for name in _REGISTRIES.keys() & sys.modules.keys():
        _register(sys.modules[name])
    sys.meta_path.insert(0, _RegisterAfterImport())


def _experts_forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    from moefuse._modules import experts_implementation

    return experts_implementation(module, hidden_states, top_k_index, top_k_weights)


def _register(module: ModuleType) -> None:
    # Transformers 4 has no registries, and must still import.
    registry = getattr(module, _REGISTRIES[module.__name__], None)
    if registry is not None:
        registry.register("moefuse", _experts_forward)


class _RegisterAfterImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _REGISTRIES else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        loader.exec_module = execute_and_register
        return spec
