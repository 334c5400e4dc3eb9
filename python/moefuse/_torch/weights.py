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
_NVFP4_GROUP = 16
# The nibble that stands for 0 where there are no zero points.
_INT4_ZERO = 8
# Experts are decoded a few at a time, so that the temporaries stay small beside the result.
_WEIGHTS_AT_ONCE = 1 << 26


def compute_dtype(like: Tensor) -> torch.dtype:
    """That of the forward pass's activations, when they are not quantised."""
    return torch.bfloat16 if like.is_cuda else torch.float32


def is_frozen(name: str, stacks: dict[str, Tensor]) -> bool:
    """Whether it is the codes, scales or zero points of quantised weights."""
    return name.endswith(("_scale", "_zero_point")) or f"{name}_scale" in stacks


def matrices_of(
    name: str, stacks: dict[str, Tensor], options: ExpertsOptions, dtype: torch.dtype
) -> Tensor:
    if not is_frozen(name, stacks):
        if not stacks[name].is_floating_point():
            raise RuntimeError(f"moefuse has no backward pass through GGUF blocks, as in {name}")
        return stacks[name].to(dtype)
    has_both = name == "gate_up" and "up" not in stacks and options.activation.name != "relu2"
    format = options.format or (None if stacks[name].dtype == torch.float8_e4m3fn else "mxfp4")
    scales, zero_points = stacks[f"{name}_scale"], stacks.get(f"{name}_zero_point")
    if format == "nvfp4":
        scales = _whole_scales(scales, stacks[f"{name}_global_scale"], options.interleaved)
    matrices: Tensor = _dequantise(
        stacks[name], scales, zero_points, format, 2 if has_both else 1, dtype
    )
    return matrices


def _whole_scales(scales: Tensor, global_scales: Tensor, interleaved: bool) -> Tensor:
    """NVFP4's two scales as one."""
    factors = global_scales.reshape(len(scales), -1, 1)
    runs = scales.shape[1] // factors.shape[1]
    by_row = factors.repeat(1, runs, 1) if interleaved else factors.repeat_interleave(runs, 1)
    return scales.view(torch.float8_e4m3fn).float() * by_row


@torch.library.custom_op("moefuse::dequantise", mutates_args=())
def _dequantise(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    format: str | None,
    parts: int,
    dtype: torch.dtype,
) -> Tensor:
    """Each of a matrix's `parts`, which are gate and up, starts its own blocks."""
    matrices = _empty_matrices(codes, scales, zero_points, format, parts, dtype)
    experts, rows, columns = matrices.shape
    parts = min(parts, scales.shape[1])
    height = _side(rows // parts, scales.shape[1] // parts)
    width = _NVFP4_GROUP if format == "nvfp4" else _side(columns, scales.shape[2])

    def by_row(blocks: Tensor) -> Tensor:
        repeated: Tensor = blocks.unflatten(1, (parts, -1)).repeat_interleave(height, 2)
        return repeated[:, :, : rows // parts].flatten(1, 2)

    scales = by_row(_values_of_scales(scales))
    shifts = None if zero_points is None else by_row(_INT4_ZERO - zero_points.to(dtype))
    step = max(1, _WEIGHTS_AT_ONCE // (rows * columns))
    whole = columns // width
    for start in range(0, experts, step):
        values = _values_of_codes(codes[start : start + step], format, dtype)
        if shifts is not None:
            values += shifts[start : start + step].repeat_interleave(width, 2)[..., :columns]
        scale, out = scales[start : start + step], matrices[start : start + step]
        blocks = [part[..., : whole * width].unflatten(2, (whole, width)) for part in (values, out)]
        torch.mul(blocks[0], scale[..., :whole, None], out=blocks[1])
        if whole * width < columns:
            torch.mul(
                values[..., whole * width :], scale[..., whole:], out=out[..., whole * width :]
            )
    return matrices


def _empty_matrices(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    format: str | None,
    parts: int,
    dtype: torch.dtype,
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
    return [*map(float, json.loads(str(native.values_of_bytes(format, held_in))).split())]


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
