"""The layers that are timed: the same seeded tensors in every process."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 128
FP8_MAX = 448.0
# The deviation of the FP8 codes, which then span the format as a real checkpoint's do.
CODE_DEVIATION = 128.0
# The deviation of the logit bias in each kind of routing.
ROUTINGS = {"uniform": 0.0, "skewed": 0.5}


class Shape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.inner


SHAPES = {
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "deepseek-v4-flash": Shape(4096, 2048, 256, 6),
    "minimax-m3": Shape(6144, 3072, 128, 4),
    "deepseek-v3": Shape(7168, 2048, 256, 8),
}


def parse_shape(text: str) -> Shape:
    """A name from SHAPES, or HxIxExK."""
    return SHAPES.get(text) or Shape(*map(int, text.split("x")))


class Projection(NamedTuple):
    codes: Tensor
    scales: Tensor

    @staticmethod
    def random(experts: int, rows: int, depth: int) -> "Projection":
        codes = torch.empty(experts, rows, depth, dtype=torch.float8_e4m3fn, device="cuda")
        for part in codes.split(8):
            values = torch.randn(part.shape, dtype=torch.bfloat16, device="cuda")
            part.copy_(values.mul_(CODE_DEVIATION).clamp_(-FP8_MAX, FP8_MAX))
        spread = 0.5 + torch.rand(experts, rows // BLOCK, depth // BLOCK, device="cuda")
        return Projection(codes, spread / (CODE_DEVIATION * depth**0.5))

    def values(self, expert: int) -> Tensor:
        codes, scales = self.codes[expert], self.scales[expert]
        blocks = codes.float().view(scales.shape[0], BLOCK, scales.shape[1], BLOCK)
        return (blocks * scales[:, None, :, None]).view(codes.shape)


@dataclass
class Workload:
    """Block-FP8 experts with plain SwiGLU, behind a normalised softmax router."""

    shape: Shape
    gate_up: Projection
    down: Projection
    router: Tensor
    unit_bias: Tensor

    @staticmethod
    def random(shape: Shape) -> "Workload":
        torch.manual_seed(0)
        hidden, inner, experts, _ = shape
        return Workload(
            shape,
            Projection.random(experts, 2 * inner, hidden),
            Projection.random(experts, hidden, inner),
            (torch.randn(experts, hidden, device="cuda") / hidden**0.5).bfloat16(),
            torch.randn(experts, device="cuda"),
        )

    def logit_bias(self, routing: str) -> Tensor | None:
        return self.unit_bias * ROUTINGS[routing] if ROUTINGS[routing] else None

    def inputs(self, tokens: int) -> Tensor:
        """One input for each call in a graph: enough of them that no weight stays in L2."""
        torch.manual_seed(tokens)
        calls = 16 if tokens <= 8 else 4 if tokens <= 512 else 2
        return torch.randn(calls, tokens, self.shape.hidden, dtype=torch.bfloat16, device="cuda")

    def logits(self, x: Tensor, bias: Tensor | None) -> Tensor:
        logits = torch.mm(x, self.router.T, out_dtype=torch.float32)
        return logits if bias is None else logits.add_(bias)

    def experts_touched(self, inputs: Tensor, bias: Tensor | None) -> float:
        chosen = (self.logits(x, bias).topk(self.shape.top_k).indices for x in inputs)
        return sum(len(torch.unique(ids)) for ids in chosen) / len(inputs)

    def error(self, x: Tensor, y: Tensor, bias: Tensor | None) -> float:
        """Relative L2 error of the first and last tokens, against unquantised FP32."""
        x, y = x[[0, -1]], y[[0, -1]]
        best = self.logits(x, bias).topk(self.shape.top_k)
        expected = torch.zeros_like(y, dtype=torch.float32)
        for token, ids in enumerate(best.indices.tolist()):
            for expert, weight in zip(ids, best.values[token].softmax(0), strict=True):
                gate, up = (self.gate_up.values(expert) @ x[token].float()).chunk(2)
                expected[token] += weight * (
                    self.down.values(expert) @ (gate * gate.sigmoid() * up)
                )
        return float((y - expected).norm() / expected.norm())
