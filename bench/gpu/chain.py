"""DeepGEMM's two grouped GEMMs, with Triton kernels to sort, quantise, activate and combine."""

from typing import TypeAlias

import deep_gemm
import torch
import triton
import triton.language as tl
from torch import Tensor

from weights import BLOCK
from workload import Workload

# Triton's stand-in for every kernel argument: a pointer or a number.
Value: TypeAlias = tl.tensor
# Groups of 128 columns that one program handles.
GROUPS = tl.constexpr(8)


@triton.jit
def columns_of(part: Value) -> Value:
    return (part * GROUPS + tl.arange(0, GROUPS))[:, None] * 128 + tl.arange(0, 128)[None, :]


@triton.jit
def store_fp8(
    values: Value, codes: Value, scales: Value, scale_stride: Value, width: tl.constexpr
) -> None:
    columns = columns_of(tl.program_id(1))
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(codes + columns, (values / scale[:, None]).to(tl.float8e4nv), columns < width)
    tl.store(scales + groups * scale_stride, scale, groups * 128 < width)


@triton.jit
def quantize_kernel(
    x: Value, codes: Value, scales: Value, row_stride: Value, stride: Value, width: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = columns_of(tl.program_id(1))
    values = tl.load(x + row * width + columns, columns < width, 0).to(tl.float32)
    store_fp8(values, codes + row * width, scales + row * row_stride, stride, width)


@triton.jit
def rank_kernel(ids: Value, counts: Value, ranks: Value, slots: Value) -> None:
    slot = tl.program_id(0) * 128 + tl.arange(0, 128)
    expert = tl.load(ids + slot, slot < slots)
    tl.store(ranks + slot, tl.atomic_add(counts + expert, 1, slot < slots, "relaxed"), slot < slots)


@triton.jit
def place_kernel(
    ids: Value, counts: Value, rows: Value, owners: Value, slots: Value, experts: tl.constexpr
) -> None:
    """Turns ranks into rows of a layout where each expert starts on a multiple of 128."""
    padded = tl.cdiv(tl.load(counts + tl.arange(0, experts)), 128) * 128
    slot = tl.program_id(0) * 128 + tl.arange(0, 128)
    expert = tl.load(ids + slot, slot < slots, 0)
    row = tl.gather(tl.cumsum(padded) - padded, expert, 0) + tl.load(rows + slot, slot < slots)
    tl.store(rows + slot, row, slot < slots)
    tl.store(owners + row, expert, slot < slots)


@triton.jit
def scatter_kernel(
    x: Value,
    rows: Value,
    codes: Value,
    scales: Value,
    stride: Value,
    width: tl.constexpr,
    top_k: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = columns_of(tl.program_id(1))
    values = tl.load(x + token * width + columns, columns < width, 0).to(tl.float32)
    for choice in tl.static_range(top_k):
        row = tl.load(rows + token * top_k + choice).to(tl.int64)
        store_fp8(values, codes + row * width, scales + row, stride, width)


@triton.jit
def activate_kernel(
    gate_up: Value, rows: Value, codes: Value, scales: Value, stride: Value, width: tl.constexpr
) -> None:
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    columns = columns_of(tl.program_id(1))
    gate = tl.load(gate_up + 2 * row * width + columns, columns < width, 0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + columns, columns < width, 0).to(tl.float32)
    store_fp8(gate * tl.sigmoid(gate) * up, codes + row * width, scales + row, stride, width)


@triton.jit
def combine_kernel(
    outputs: Value, rows: Value, weights: Value, y: Value, width: tl.constexpr, top_k: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = columns_of(tl.program_id(1))
    total = tl.zeros((GROUPS, 128), tl.float32)
    for choice in tl.static_range(top_k):
        row = tl.load(rows + token * top_k + choice).to(tl.int64)
        values = tl.load(outputs + row * width + columns, columns < width, 0).to(tl.float32)
        total += tl.load(weights + token * top_k + choice) * values
    tl.store(y + token * width + columns, total.to(tl.bfloat16), columns < width)


def grid(rows: int, width: int) -> tuple[int, int]:
    return rows, triton.cdiv(width, BLOCK * GROUPS.value)


def quantize(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    quantize_kernel[grid(*x.shape)](x, codes, scales, *scales.stride(), x.shape[1])


def run_chain(work: Workload, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    hidden, inner, experts, top_k = work.shape
    slots = ids.numel()
    height = (slots // BLOCK + min(slots, experts)) * BLOCK

    def fp8_rows(width: int) -> tuple[Tensor, Tensor]:
        # DeepGEMM would transpose the scales itself if they were not column-major already.
        codes = x.new_empty(height, width, dtype=torch.float8_e4m3fn)
        return codes, x.new_empty(width // BLOCK, height, dtype=torch.float32).T

    counts = ids.new_zeros(triton.next_power_of_2(experts))
    owners = ids.new_full((height,), -1)
    rows = torch.empty_like(ids)
    rank_kernel[(triton.cdiv(slots, 128),)](ids, counts, rows, slots)
    place_kernel[(triton.cdiv(slots, 128),)](ids, counts, rows, owners, slots, len(counts))

    inputs = fp8_rows(hidden)
    scatter_kernel[grid(len(x), hidden)](x, rows, *inputs, height, hidden, top_k)
    gate_up = x.new_empty(height, 2 * inner)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(inputs, work.gate_up[:2], gate_up, owners)
    activated = fp8_rows(inner)
    activate_kernel[grid(slots, inner)](gate_up, rows, *activated, height, inner)
    outputs = x.new_empty(height, hidden)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(activated, work.down[:2], outputs, owners)
    y = torch.empty_like(x)
    combine_kernel[grid(len(x), hidden)](outputs, rows, weights, y, hidden, top_k)
    return y
