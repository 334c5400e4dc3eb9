"""The layers that are timed: the same seeded tensors in every process."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from weights import FORMATS, Format, Projection

# The deviation of the logit bias in each kind of routing. "given" is done before the timing starts.
ROUTINGS = {"uniform": 0.0, "skewed": 0.5, "given": 0.0}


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
    "qwen3.5-35b": Shape(2048, 512, 256, 8),
    "deepseek-v4-flash": Shape(4096, 2048, 256, 6),
    "minimax-m3": Shape(6144, 3072, 128, 4),
    "deepseek-v3": Shape(7168, 2048, 256, 8),
    "gpt-oss-120b": Shape(2880, 2880, 128, 4),
    # One of eight ranks' columns.
    "deepseek-v3-tp8": Shape(7168, 256, 256, 8),
    "kimi-k2.5-tp8": Shape(7168, 256, 384, 8),
}


def parse_shape(text: str) -> Shape:
    """A name from SHAPES, or HxIxExK."""
    return SHAPES.get(text) or Shape(*map(int, text.split("x")))


@dataclass
class Workload:
    """Experts with plain SwiGLU, behind a normalised softmax router."""

    shape: Shape
    format: Format
    gate_up: Projection
    down: Projection
    router: Tensor
    unit_bias: Tensor

    @staticmethod
    def random(shape: Shape, format_name: str) -> "Workload":
        torch.manual_seed(0)
        hidden, inner, experts, _ = shape
        return Workload(
            shape,
            format_ := FORMATS[format_name],
            format_.random(experts, 2 * inner, hidden),
            format_.random(experts, hidden, inner),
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
