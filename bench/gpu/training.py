"""Qwen3-30B's layer in BF16, forward and backward: Transformers' grouped_mm and moefuse.nn.MoE."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

import moefuse
from moefuse.nn import MoE
from timing import ROUNDS, host_us

HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8
TOKEN_COUNTS = (4096, 16384)
STEPS = 7
REST_SECONDS = 0.25
# A few tokens get another expert, since Transformers rounds its logits to BF16.
MOST_DISAGREEMENT = 0.2


def make_blocks() -> dict[str, torch.nn.Module]:
    """They share their weights."""
    config = Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=WIDTH,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    with torch.device("cuda"):
        block: Any = Qwen3MoeSparseMoeBlock(config).bfloat16()
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    experts = moefuse.Experts(block.experts.gate_up_proj, block.experts.down_proj)
    routing = moefuse.Routing(EXPERTS, TOP_K, normalize=True)
    return {"grouped_mm": block, "moefuse": MoE(moefuse.Layer(block.gate.weight, routing, experts))}


def step(block: torch.nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    """The gradients of x and of all weights, in an order that both blocks share."""
    block.zero_grad()
    x.grad = None
    block(x).backward(dy)
    leaves = [x, *sorted(block.parameters(), key=Tensor.data_ptr)]
    return [leaf.grad for leaf in leaves if leaf.grad is not None]


def round_ms(call: Callable[[], object]) -> list[float]:
    """Eager calls, so the host's time counts wherever the card has to wait for it."""
    time.sleep(REST_SECONDS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(STEPS + 1)]
    for mark in marks:
        call()
        mark.record()
    torch.cuda.synchronize()
    return [marks[i].elapsed_time(marks[i + 1]) for i in range(STEPS)]


def memory_mb(block: torch.nn.Module, x: Tensor, dy: Tensor) -> tuple[float, float]:
    """What is held between the two passes, the output included, and the peak of both."""
    block.zero_grad()
    x.grad = None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = block(x)
    kept = torch.cuda.memory_allocated() - before
    y.backward(dy)
    return kept / 1e6, (torch.cuda.max_memory_allocated() - before) / 1e6


def compare(blocks: dict[str, torch.nn.Module], tokens: int) -> None:
    x, dy = torch.randn(2, 1, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    x.requires_grad_()
    for theirs, ours in zip(*(step(block, x, dy) for block in blocks.values()), strict=True):
        if not (ours - theirs).norm() < MOST_DISAGREEMENT * theirs.norm():
            sys.exit(f"the gradients of shape {list(ours.shape)} disagree")
    times: dict[str, list[float]] = {name: [] for name in blocks}
    for _ in range(ROUNDS):
        for name, block in blocks.items():
            times[name] += round_ms(partial(step, block, x, dy))
    for name, block in blocks.items():
        kept, peak = memory_mb(block, x, dy)
        median = statistics.median(times[name])
        print(f"{tokens:>6}{name:>12}{median:>10.2f}{kept:>10.1f}{peak:>10.0f}", flush=True)


def main() -> None:
    torch.manual_seed(0)
    blocks = make_blocks()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'T':>6}{'':>12}{'ms':>10}{'kept, MB':>10}{'peak, MB':>10}")
    for tokens in TOKEN_COUNTS:
        compare(blocks, tokens)
    token = torch.randn(1, HIDDEN, device="cuda", dtype=torch.bfloat16)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            cost = host_us(partial(blocks["moefuse"], token))
        print(f"a call of one token under {mode.__name__} costs the host {cost:.1f} us")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU, and PyTorch finds none")
    main()
