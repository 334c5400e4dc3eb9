"""Turns each matrix into the library's layout on its way from the checkpoint to the parameter.

The parameters then never hold another layout, so every way to reload them works, and loading needs
no more memory than a matrix.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from moefuse._engines.weights import Recipe

Convert = Callable[[Tensor], Tensor]

# GPTQ's first format subtracts this from each word of zero points, borrows and all.
_GPTQ_ONES = 0x11111111


def empty_parameters(recipe: Recipe, module: Any) -> dict[str, Tensor]:
    """By attribute, data in the library's layout for parameters that are yet to be loaded."""
    if recipe.repacked_from is None or recipe.format == "nvfp4":
        return {}
    names, data = recipe.names(), {}
    for projection in ("gate_up", "down"):
        codes, scales = (getattr(module, names[projection + part]) for part in ("", "_scale"))
        rows = scales.shape[2 if getattr(scales, "is_transposed", False) else 1]
        octets = data[names[projection]] = codes.data.view(torch.uint8).view(len(codes), rows, -1)
        # Not from the scales, of which SGLang 0.5.17 gives a GPTQ shard too many.
        columns = octets.shape[2] * (2 if recipe.is_packed else 1)
        shape = len(codes), rows, columns // recipe.block[1] if recipe.block else 1
        data[names[f"{projection}_scale"]] = scales.new_zeros(shape)
        if recipe.zero_point:
            data[names[f"{projection}_zero_point"]] = scales.new_zeros(shape, dtype=torch.uint8)
    return data


def convert_while_loading(recipe: Recipe, module: Any, loader_transposes: bool = False) -> None:
    """`loader_transposes` says that it does so to all but zero points, whatever the parameter."""
    # For shards that cut a group, `MoeWNA16Method` makes the groups smaller.
    converters = _converters(recipe.repacked_from, getattr(module, "group_size_div_factor", 1))
    for argument, attribute in recipe.names().items():
        part = argument.removeprefix("gate_up").removeprefix("down")
        if part in converters:
            parameter = getattr(module, attribute)
            is_turned = loader_transposes and part != "_zero_point"
            parameter.is_transposed = False
            parameter.weight_loader = _loader(module.weight_loader, converters[part], is_turned)


def _loader(load: Any, convert: Convert, is_turned: bool) -> Any:
    @wraps(load)
    def weight_loader(param: Tensor, loaded_weight: Tensor, *others: Any, **named: Any) -> Any:
        matrix = convert(loaded_weight if param.is_meta else loaded_weight.to(param.device))
        return load(param, matrix.mT if is_turned else matrix, *others, **named)

    return weight_loader


def _converters(source: str | None, repeats: int) -> dict[str, Convert]:
    def by_row(groups: Tensor) -> Tensor:
        return groups.mT.repeat_interleave(repeats, -1)

    match source:
        case "compressed-nvfp4":
            return {"_global_scale": torch.reciprocal}
        case "compressed-integers":
            return {
                "": _bytes,
                "_scale": lambda scales: scales,
                "_zero_point": lambda words: _nibbles(words.mT).mT,
            }
        case "awq":
            return {
                "": lambda words: _pairs(_awq_nibbles(words).mT),
                "_scale": by_row,
                "_zero_point": lambda words: by_row(_awq_nibbles(words)),
            }
        case "gptq" | "gptq_v2":
            restore = partial(torch.add, other=_GPTQ_ONES if source == "gptq" else 0)
            return {
                "": lambda words: _bytes(words.mT),
                "_scale": by_row,
                "_zero_point": lambda words: by_row(_nibbles(restore(words))),
            }
    return {}


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _nibbles(words: Tensor) -> Tensor:
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _awq_nibbles(words: Tensor) -> Tensor:
    """A word has its even columns first."""
    return torch.unflatten(_nibbles(words), -1, (-1, 2, 4)).mT.flatten(-3)


def _pairs(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4
