"""Random weights in each format, with a deviation of about 1 / sqrt(depth)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 128
FP8_MAX = 448.0
# The deviation of the FP8 codes, which then span the format as a real checkpoint's do.
CODE_DEVIATION = 128.0
MXFP4_GROUP = 32
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_DEVIATION = 2.9


class Projection(NamedTuple):
    codes: Tensor
    scales: Tensor | None

    def values(self, expert: int) -> Tensor:
        codes = self.codes[expert]
        if self.scales is None:
            return codes.float()
        scales = self.scales[expert]
        if codes.dtype == torch.uint8:
            nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1).long()
            values = scales.new_tensor(E2M1_MAGNITUDES, dtype=torch.float32)[nibbles & 7]
            codes, scales = torch.where(nibbles > 7, -values, values), (scales - 127.0).exp2()
        blocks = codes.float().view(len(scales), len(codes) // len(scales), scales.shape[1], -1)
        return (blocks * scales[:, None, :, None]).view(codes.shape)


def block_fp8(experts: int, rows: int, depth: int) -> Projection:
    codes = torch.empty(experts, rows, depth, dtype=torch.float8_e4m3fn, device="cuda")
    for part in codes.split(8):
        values = torch.randn(part.shape, dtype=torch.bfloat16, device="cuda")
        part.copy_(values.mul_(CODE_DEVIATION).clamp_(-FP8_MAX, FP8_MAX))
    spread = 0.5 + torch.rand(experts, rows // BLOCK, depth // BLOCK, device="cuda")
    return Projection(codes, spread / (CODE_DEVIATION * depth**0.5))


def bf16(experts: int, rows: int, depth: int) -> Projection:
    values = torch.empty(experts, rows, depth, dtype=torch.bfloat16, device="cuda")
    return Projection(values.normal_(std=depth**-0.5), None)


def mxfp4(experts: int, rows: int, depth: int) -> Projection:
    def random_bytes(first: int, end: int, columns: int) -> Tensor:
        return torch.randint(first, end, (experts, rows, columns), dtype=torch.uint8, device="cuda")

    exponent = 127 - round(E2M1_DEVIATION * depth**0.5).bit_length()
    return Projection(
        random_bytes(0, 256, depth // 2), random_bytes(exponent, exponent + 2, depth // MXFP4_GROUP)
    )


@dataclass(frozen=True)
class Format:
    random: Callable[[int, int, int], Projection]
    bytes_per_weight: float
    # Those of `moefuse.Experts`.
    options: dict[str, Any]
    has_fp8_activations: bool = False


FORMATS = {
    "fp8": Format(block_fp8, 1, {}, has_fp8_activations=True),
    "precise": Format(block_fp8, 1, {"precise": True}),
    "bf16": Format(bf16, 2, {}),
    "mxfp4": Format(mxfp4, 1 / 2 + 1 / MXFP4_GROUP, {"format": "mxfp4"}),
}
