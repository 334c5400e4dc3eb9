"""A module as Transformers built it, without the wrappers, hooks and sharding added since.

Probes run on such a copy. They then test the module's own maths, and no user's hook sees them.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.nn.utils import parametrize

from moefuse._transformers.classes import own_class

_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()
_OF_CALLS = {"forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}


def core_of(module: Any, names: Collection[str]) -> Any:
    """`module`, or if that is a wrapper, the module in it that has the tensors called `names`."""
    parts = {name.partition(".")[0] for name in names}
    owners = {path: inner for path, inner in module.named_modules() if parts <= _parts_of(inner)}
    if not owners or "" in owners:
        return module

    # An adapter's own matrices may have those names too.
    def likelihood(path: str) -> tuple[bool, int]:
        size = sum(tensor.numel() for tensor in owners[path].parameters())
        return any(word in path for word in ("base", "orig")), size

    return owners[max(owners, key=likelihood)]


def bare(module: Any, names: Collection[str], with_values: bool = True) -> Any:
    """A copy of `core_of(module, names)` in eval mode, which shares the tensors that are in memory.

    `with_values` fetches those that are offloaded, and gathers those that are sharded.
    """
    module = core_of(module, names)
    copy = object.__new__(own_class(module))
    torch.nn.Module.__init__(copy)
    dropped = _OF_EVERY_MODULE | _OF_CALLS
    vars(copy).update({name: value for name, value in vars(module).items() if name not in dropped})
    for name, tensor in _tensors_of(module).items():
        vars(copy).pop(name, None)
        needs_fetch = with_values and tensor is not None
        copy._buffers[name] = _in_memory(module, name, tensor) if needs_fetch else tensor
    for name, child in module._modules.items():
        if name != "parametrizations":
            below = [path.partition(".")[2] for path in names if path.startswith(f"{name}.")]
            copy._modules[name] = None if child is None else bare(child, below, with_values)
    copy.training = False
    return copy


def _parts_of(module: Any) -> set[str]:
    parametrised = module._modules.get("parametrizations", ())
    return {*module._parameters, *module._buffers, *module._modules, *vars(module), *parametrised}


def _tensors_of(module: Any) -> dict[str, Any]:
    """Those that `forward` reads. Parametrisations and pruning compute them from others."""
    computed = {name: v for name, v in vars(module).items() if isinstance(v, torch.Tensor)}
    if parametrize.is_parametrized(module):
        computed |= {name: _evaluated(steps) for name, steps in module.parametrizations.items()}
    stored = {**module._parameters, **module._buffers}
    # Such as `weight_orig` and `weight_mask`, from which a hook computes `weight`.
    ingredients = {f"{name}_{part}" for name in computed for part in ("orig", "mask", *"guv")}
    return {name: tensor for name, tensor in stored.items() if name not in ingredients} | computed


def _evaluated(steps: Any) -> Any:
    """In eval mode, where a parametrisation neither updates its state nor draws random numbers."""
    modes = {step: step.training for step in steps.modules()}
    try:
        return steps.eval()()
    finally:
        for step, mode in modes.items():
            step.training = mode


def _in_memory(module: Any, name: str, tensor: Any) -> Any:
    hook = getattr(module, "_hf_hook", None)
    if tensor.is_meta and getattr(hook, "offload", False):
        assert hook is not None
        return hook.weights_map[name].to(hook.execution_device)
    if tensor.is_meta:
        raise ValueError(f"{name}: expected a tensor in memory, got one that is offloaded")
    # FSDP2 shards a parameter between calls.
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise ValueError(f"{name}: expected a plain tensor, got a {type(tensor).__name__}")
    return tensor.detach()
