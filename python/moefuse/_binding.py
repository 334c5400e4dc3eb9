"""Runs a PyTorch module's weights through the library, eagerly or in a compiled graph."""

import ctypes
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from moefuse._layer import Experts, Layer
from moefuse._plans import BlockPlan, ExpertsPlan
from moefuse._weights import Weights

_NO_GRADIENTS = (
    "moefuse has no backward pass, but {}. Run the model in eval mode under torch.no_grad(), and"
    " train a copy that does not use moefuse."
)

# By id, which a graph can hold where it cannot hold a module.
_compiled_modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Bound:
    """An operation on the weights as they are now."""

    operation: Layer | Experts
    weights: Weights
    # The keywords under which a layer takes a call's inputs.
    extras: tuple[str, ...]

    @classmethod
    def of(cls, plan: BlockPlan | ExpertsPlan, module: torch.nn.Module) -> "Bound":
        weights = Weights(module)
        operation = plan.build(weights)
        weights.require_all_taken()
        if isinstance(plan, ExpertsPlan):
            return cls(operation, weights, ())
        return cls(operation, weights, plan.extras)

    def __call__(self, x: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        self.weights.update_copies()
        inputs = [tensor.contiguous() for tensor in inputs]
        if isinstance(self.operation, Experts):
            return self.operation(x.contiguous(), inputs[0], inputs[1])
        extras: dict[str, Any] = dict(zip(self.extras, inputs, strict=True))
        return self.operation(x.contiguous(), **extras)


class Binding(torch.nn.Module):
    """The child `moefuse` of a module that the library runs. It owns no parameters.

    Being a child, it hears of `Module.to`, and lets go of the weights that are being replaced.
    """

    def __init__(self, plan: BlockPlan | ExpertsPlan, can_fall_back: bool) -> None:
        super().__init__()
        self.plan = plan
        self._can_fall_back = can_fall_back
        self._state: tuple[list[int], Bound | None] | None = None

    def current(self, module: torch.nn.Module) -> Bound | None:
        """None, with a warning, if the weights have become something that the library refuses."""
        addresses = [tensor.data_ptr() for tensor in _tensors_of(module)]
        state = self._state
        if state is None or state[0] != addresses:
            self._state = bound = None
            try:
                bound = Bound.of(self.plan, module)
            except (ValueError, RuntimeError) as error:
                if not self._can_fall_back:
                    raise
                warnings.warn(f"moefuse hands a block back to Transformers: {error}", stacklevel=1)
            # Binding may move a shared expert.
            self._state = state = ([tensor.data_ptr() for tensor in _tensors_of(module)], bound)
        return state[1]

    def _apply(self, fn: Any, recurse: bool = True) -> "Binding":
        self._state = None
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": None}


def run(module: Any, x: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor | None:
    """The module's output for `x` ([T, H]), or None if the library cannot run it now."""
    if torch.is_grad_enabled():
        tracked = [t for t in (x, *inputs, *module.parameters()) if t.requires_grad]
        if tracked and module.training:
            raise RuntimeError(_NO_GRADIENTS.format("this call is in training mode"))
        with torch.no_grad():
            y = run(module, x, inputs)
        # In eval mode, only a call of `backward` shows that gradients were wanted.
        return (
            y - sum(_zero_without_gradient(t) for t in tracked) if tracked and y is not None else y
        )
    if torch.compiler.is_compiling():
        if not _prepare_for_graph(id(module)):
            return None
        result: torch.Tensor = _run_in_graph(id(module), x, inputs, list(module.parameters()))
        return result
    bound = _current(module)
    return None if bound is None else bound(x, inputs)


def _current(module: Any) -> Bound | None:
    if "moefuse" not in module._modules:
        # The first call under experts_implementation="moefuse", where a refusal is an error.
        module.moefuse = Binding(ExpertsPlan.of(module), can_fall_back=False)
    binding: Binding = module._modules["moefuse"]
    return binding.current(module)


def _tensors_of(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Several times faster than `parameters` and `buffers`, and run for each layer and token."""
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None:
            yield tensor
    for child in module._modules.values():
        if child is not None:
            yield from _tensors_of(child)


def _prepare_for_graph(key: int) -> bool:
    """Runs while a graph is traced. Dynamo can pass the live module's id, but not the module."""
    module = _compiled_modules[key] = ctypes.cast(key, ctypes.py_object).value
    return _current(module) is not None


# It takes the weights so that the graph is compiled again when their dtype or device changes.
@torch.library.custom_op("moefuse::run_module", mutates_args=())
def _run_in_graph(
    key: int, x: torch.Tensor, inputs: list[torch.Tensor], weights: list[torch.Tensor]
) -> torch.Tensor:
    bound = _current(_compiled_modules[key])
    if bound is None:
        raise RuntimeError("moefuse can no longer run a block that was compiled; compile again")
    return bound(x, inputs)


@torch.library.custom_op("moefuse::zero_without_gradient", mutates_args=())
def _zero_without_gradient(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_zeros((), dtype=torch.float32)


# An operation of its own, because compiling traces a backward pass that may never be run.
@torch.library.custom_op("moefuse::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: torch.Tensor) -> torch.Tensor:
    raise RuntimeError(_NO_GRADIENTS.format("a gradient was asked for"))


def _remember_input(ctx: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype


torch.compiler.assume_constant_result(_prepare_for_graph)
_run_in_graph.register_fake(lambda key, x, inputs, weights: x.new_empty(x.shape))
_zero_without_gradient.register_fake(lambda tensor: tensor.new_empty((), dtype=torch.float32))
_refuse_gradient.register_fake(torch.empty_like)
_zero_without_gradient.register_autograd(
    lambda ctx, gradient: _refuse_gradient(gradient).to(ctx.dtype).expand(ctx.shape),
    setup_context=_remember_input,
)
