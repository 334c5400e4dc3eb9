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
NVFP4_GROUP = 16
# As Kimi has them, and with zero points as AWQ has.
INT4_GROUP = 32
AWQ_GROUP = 128
INT4_DEVIATION = 4.7
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_DEVIATION = 2.9


class Projection(NamedTuple):
    codes: Tensor
    scales: Tensor | None
    zero_points: Tensor | None = None
    global_scales: Tensor | None = None

    def of(self, experts: range) -> "Projection":
        part = slice(experts.start, experts.stop)
        return self._replace(
            **{name: tensor[part] for name, tensor in self._asdict().items() if tensor is not None}
        )

    def values(self, expert: int) -> Tensor:
        codes = self.codes[expert]
        if self.scales is None:
            return codes.float()
        scales = self.scales[expert]
        scales = (scales - 127.0).exp2() if scales.dtype == torch.uint8 else scales.float()
        if self.global_scales is not None:
            scales = scales * self.global_scales[expert]
        if codes.dtype == torch.uint8:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1).long()
            if self.zero_points is not None:
                codes = codes - self.zero_points[expert].repeat_interleave(AWQ_GROUP, 1)
            elif self.scales.dtype == torch.bfloat16:
                codes = codes - 8
            else:
                magnitudes = scales.new_tensor(E2M1_MAGNITUDES)[codes & 7]
                codes = torch.where(codes > 7, -magnitudes, magnitudes)
        blocks = codes.float().view(len(scales), len(codes) // len(scales), scales.shape[1], -1)
        return (blocks * scales[:, None, :, None]).view(codes.shape)


def block_fp8(experts: int, rows: int, depth: int) -> Projection:
    codes = torch.empty(experts, rows, depth, dtype=torch.float8_e4m3fn, device="cuda")
    for part in codes.split(8):
        values = torch.randn(part.shape, dtype=torch.bfloat16, device="cuda")
        part.copy_(values.mul_(CODE_DEVIATION).clamp_(-FP8_MAX, FP8_MAX))
    spread = around_one(experts, rows // BLOCK, depth // BLOCK)
    return Projection(codes, spread / (CODE_DEVIATION * depth**0.5))


def bf16(experts: int, rows: int, depth: int) -> Projection:
    values = torch.empty(experts, rows, depth, dtype=torch.bfloat16, device="cuda")
    return Projection(values.normal_(std=depth**-0.5), None)


def random_bytes(first: int, end: int, *shape: int) -> Tensor:
    return torch.randint(first, end, shape, dtype=torch.uint8, device="cuda")


def around_one(*shape: int) -> Tensor:
    return 0.5 + torch.rand(shape, device="cuda")


def mxfp4(experts: int, rows: int, depth: int) -> Projection:
    exponent = 127 - round(E2M1_DEVIATION * depth**0.5).bit_length()
    return Projection(
        random_bytes(0, 256, experts, rows, depth // 2),
        random_bytes(exponent, exponent + 2, experts, rows, depth // MXFP4_GROUP),
    )


def nvfp4(experts: int, rows: int, depth: int) -> Projection:
    scales = CODE_DEVIATION * around_one(experts, rows, depth // NVFP4_GROUP)
    return Projection(
        random_bytes(0, 256, experts, rows, depth // 2),
        scales.to(torch.float8_e4m3fn),
        global_scales=around_one(experts) / (CODE_DEVIATION * E2M1_DEVIATION * depth**0.5),
    )


def int4(experts: int, rows: int, depth: int, group: int = INT4_GROUP) -> Projection:
    scales = around_one(experts, rows, depth // group) / (INT4_DEVIATION * depth**0.5)
    return Projection(random_bytes(0, 256, experts, rows, depth // 2), scales.bfloat16())


def int4_with_zero_points(experts: int, rows: int, depth: int) -> Projection:
    points = random_bytes(6, 10, experts, rows, depth // AWQ_GROUP)
    return int4(experts, rows, depth, AWQ_GROUP)._replace(zero_points=points)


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
    "mxfp4-fp8": Format(
        mxfp4,
        1 / 2 + 1 / MXFP4_GROUP,
        {"format": "mxfp4", "activations": "fp8"},
        has_fp8_activations=True,
    ),
    "int4": Format(int4, 1 / 2 + 2 / INT4_GROUP, {"format": "int4"}),
    "nvfp4": Format(nvfp4, 1 / 2 + 1 / NVFP4_GROUP, {"format": "nvfp4"}),
    "int4-zero-points": Format(int4_with_zero_points, 1 / 2 + 3 / AWQ_GROUP, {"format": "int4"}),
}
