"""gpt-oss as Transformers keeps it in MXFP4: in Triton's tensors, laid out for Triton's kernels.

They are read as `save_pretrained` reads them, through `storage.layout.unswizzle_data`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any

import torch

from moefuse._transformers.layout import Layout


def holds(block: Any) -> bool:
    return hasattr(block.experts, "gate_up_proj_precision_config")


def has_its_forward(block: Any) -> bool:
    """Transformers gives each such block a function of its own, or in later releases a class."""
    forward = vars(block).get("_old_forward", block.forward)
    return getattr(forward, "__module__", None) == "transformers.integrations.mxfp4"


def drop_forwards(block: Any) -> None:
    """They expect Triton's layout."""
    for module in (block, block.experts):
        if "_old_forward" in vars(module):
            module._old_forward = MethodType(type(module).forward, module)
        else:
            vars(module).pop("forward", None)


def forward_by_parts(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in for Transformers' code, which calls Triton and not the block's children."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits, weights, ids = block.router(x)
    return block.experts(x, ids, weights).view_as(hidden_states), logits


def layout_for(layout: Layout) -> Layout:
    """Names the buffers that `as_buffers` adds."""
    bank = layout.experts
    return replace(
        layout, experts=replace(bank, gate=f"{bank.gate}_codes", down=f"{bank.down}_codes")
    )


@contextmanager
def as_buffers(experts: Any) -> Iterator[None]:
    """Copies the weights into buffers, as published. Unless the body raises, only those remain."""
    tensors = {}
    for name in ("gate_up_proj", "down_proj"):
        tensors[f"{name}_codes"] = getattr(experts, name)
        precision = getattr(experts, f"{name}_precision_config")
        tensors[f"{name}_codes_scale_inv"] = getattr(precision, "weight_scale", None)
    try:
        for name, tensor in tensors.items():
            experts.register_buffer(name, _unswizzled(name, tensor), persistent=False)
        yield
    except BaseException:
        for name in tensors:
            experts._buffers.pop(name, None)
        raise
    for name, tensor in tensors.items():
        tensor.storage = _BufferStorage(experts._buffers, name)


def _unswizzled(name: str, tensor: Any) -> torch.Tensor:
    if not hasattr(getattr(tensor, "storage", None), "layout"):
        raise ValueError(f"{name}: expected a tensor of Triton's, got {type(tensor).__name__}")
    rows: torch.Tensor = tensor.storage.layout.unswizzle_data(tensor.storage.data).mT.contiguous()
    # Transformers' other MXFP4 experts are int8, which is how `Bank` knows them.
    return rows.view(torch.int8 if name.endswith("_codes") else torch.uint8)


class _BufferStorage:
    """Lets `save_pretrained` read a buffer, wherever `Module.to` has moved it."""

    def __init__(self, buffers: dict[str, torch.Tensor], name: str) -> None:
        self._buffers, self._name = buffers, name

    @property
    def data(self) -> torch.Tensor:
        return self._buffers[self._name].view(torch.uint8).mT

    @property
    def layout(self) -> "_BufferStorage":
        return self

    def unswizzle_data(self, data: torch.Tensor) -> torch.Tensor:
        return data
