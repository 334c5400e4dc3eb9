"""The experts' matrices as a backward pass multiplies them: dense, and in one dtype."""

import json
import math
from functools import cache

import torch
from torch import Tensor

from moefuse._native import native
from moefuse._torch.spec import ExpertsOptions

# The sides that a block of scales may have, in the order in which the library tries them.
_SIDES = (128, 64, 32, 1)
# Experts are decoded a few at a time, so that the temporaries stay small beside the result.
_WEIGHTS_AT_ONCE = 1 << 26


def compute_dtype(like: Tensor) -> torch.dtype:
    """That of the forward pass's activations, when they are not quantised."""
    return torch.bfloat16 if like.is_cuda else torch.float32


def is_frozen(name: str, stacks: dict[str, Tensor]) -> bool:
    """Whether it is the codes or the scales of quantised weights."""
    return name.endswith("_scale") or f"{name}_scale" in stacks


def matrices_of(
    name: str, stacks: dict[str, Tensor], options: ExpertsOptions, dtype: torch.dtype
) -> Tensor:
    if not is_frozen(name, stacks):
        return stacks[name].to(dtype)
    has_both = name == "gate_up" and "up" not in stacks and options.activation.name != "relu2"
    format = options.format or (None if stacks[name].dtype == torch.float8_e4m3fn else "mxfp4")
    matrices: Tensor = _dequantise(
        stacks[name], stacks[f"{name}_scale"], format, 2 if has_both else 1, dtype
    )
    return matrices


@torch.library.custom_op("moefuse::dequantise", mutates_args=())
def _dequantise(
    codes: Tensor, scales: Tensor, format: str | None, parts: int, dtype: torch.dtype
) -> Tensor:
    """Each of a matrix's `parts`, which are gate and up, starts its own blocks."""
    matrices = _empty_matrices(codes, scales, format, parts, dtype)
    experts, rows, columns = matrices.shape
    parts = min(parts, scales.shape[1])
    height = _side(rows // parts, scales.shape[1] // parts)
    width = _side(columns, scales.shape[2])
    scales = _values_of_scales(scales).unflatten(1, (parts, -1))
    scales = scales.repeat_interleave(height, 2)[:, :, : rows // parts].flatten(1, 2)
    step = max(1, _WEIGHTS_AT_ONCE // (rows * columns))
    whole = columns // width
    for start in range(0, experts, step):
        values = _values_of_codes(codes[start : start + step], format, dtype)
        scale, out = scales[start : start + step], matrices[start : start + step]
        blocks = [part[..., : whole * width].unflatten(2, (whole, width)) for part in (values, out)]
        torch.mul(blocks[0], scale[..., :whole, None], out=blocks[1])
        if whole * width < columns:
            torch.mul(
                values[..., whole * width :], scale[..., whole:], out=out[..., whole * width :]
            )
    return matrices


def _empty_matrices(
    codes: Tensor, scales: Tensor, format: str | None, parts: int, dtype: torch.dtype
) -> Tensor:
    packing = (
        len(_values_of_bytes(format, codes.dtype)) // 256 * codes.element_size() if format else 1
    )
    return codes.new_empty((*codes.shape[:2], codes.shape[2] * packing), dtype=dtype)


_dequantise.register_fake(_empty_matrices)


def _side(extent: int, blocks: int) -> int:
    if blocks == 1:
        return extent
    return next(side for side in _SIDES if math.ceil(extent / side) == blocks)


def _values_of_scales(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


@cache
def _values_of_bytes(format: str, dtype: torch.dtype) -> list[float]:
    held_in = "U8" if dtype == torch.uint8 else f"I{8 * dtype.itemsize}"
    return list(json.loads(str(native.values_of_bytes(format, held_in))))


def _values_of_codes(codes: Tensor, format: str | None, dtype: torch.dtype) -> Tensor:
    """Every code is exact in BF16."""
    if not format:
        return codes.to(dtype)
    values = torch.tensor(_values_of_bytes(format, codes.dtype), dtype=dtype)
    # One lookup gives all values of a byte, as one integer.
    table = values.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[values.nbytes // 256])
    stored = codes.view(torch.uint8)
    found = table.to(codes.device, non_blocking=True).index_select(0, stored.int().flatten())
    return found.view(stored.shape).view(dtype)
