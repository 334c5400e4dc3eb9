"""Lets moefuse read the very memory that SGLang's loader writes.

Nothing is repacked after loading, since most ways to update weights skip that step.
"""

from typing import Any

import torch

from moefuse._engines.repack import empty_parameters
from moefuse._engines.sglang.recipes import Layout
from moefuse._engines.sglang.rules import require_lasting_padding, require_movable
from moefuse._engines.weights import Tensors

_MXFP4_BLOCK = 32


def replacements(layout: Layout, layer: Any) -> dict[str, torch.Tensor]:
    """By attribute, new data for the parameters that are yet to be loaded."""
    recipe = layout.recipe
    if layout.is_oversized:
        return {}
    if layout.is_transposed:
        require_movable(f"{recipe.format} weights that SGLang transposes")
        held = {name: getattr(layer, name) for name in recipe.names().values()}
        # The loader sees the shape that it expects, over memory that is laid out by rows.
        return {name: data.mT.contiguous().mT for name, data in held.items() if data.dim() == 3}
    recipe.require_whole_groups(layer.intermediate_size_per_partition)
    if repacked := empty_parameters(recipe, layer):
        return repacked
    padded = recipe.padding(layer)
    if padded:
        require_lasting_padding()
    return padded


def views(layout: Layout, layer: Any, tensors: Tensors) -> Tensors:
    """The parameters in the shapes that `Experts` takes."""
    present = {name: tensor.data for name, tensor in tensors.items() if tensor is not None}
    if layout.is_transposed:
        return {name: data.mT if data.dim() == 3 else data for name, data in present.items()}
    return _without_excess(layout, layer, present) if layout.is_oversized else present


def _without_excess(layout: Layout, layer: Any, tensors: dict[str, torch.Tensor]) -> Tensors:
    """Cuts MXFP4 parameters down to what the loader writes: less to read, and nothing stale."""
    hidden, width = layer.hidden_size, _loaded_width(layer)
    weights_per_column = {"": 2, "_scale": _MXFP4_BLOCK, "_bias": None}
    recipe, cut = layout.recipe, {}
    for kind, step in weights_per_column.items():
        if f"down{kind}" not in tensors:
            continue
        gate_up, down = tensors[f"gate_up{kind}"], tensors[f"down{kind}"][:, :hidden]
        if step is not None:
            gate_up, down = gate_up[..., : hidden // step], down[..., : width // step]
        cut[f"down{kind}"] = down
        half = gate_up.shape[1] // 2
        if recipe.activation.name == "relu2":
            cut[f"gate_up{kind}"] = gate_up[:, :width]
        elif recipe.interleaved or half == width:
            cut[f"gate_up{kind}"] = gate_up[:, : 2 * width]
        else:
            cut[f"gate_up{kind}"] = gate_up[:, :width]
            cut[f"up{kind}"] = gate_up[:, half : half + width]
    return cut


def _loaded_width(layer: Any) -> int:
    """Ranks get whole blocks of columns, so the last one may get fewer than the others."""
    even: int = layer.intermediate_size_per_partition
    share = even + -even % _MXFP4_BLOCK
    left: int = even * layer.moe_tp_size - share * layer.moe_tp_rank
    return max(0, min(share, left))
