"""DeepSeek-V4's routing chain in a CUDA graph: eager, through Inductor and through moefuse."""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import moefuse
from timing import graph_us

EXPERTS, TOP_K, SCALE = 256, 6, 1.5
TOKEN_COUNTS = (1, 4096)
CALLS_IN_A_GRAPH = 20

Chain = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def chain(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = torch.nn.functional.softplus(logits).sqrt()
    ids = (scores + bias).topk(TOP_K, sorted=False).indices
    weights = scores.gather(1, ids)
    return ids, weights / (weights.sum(-1, keepdim=True) + 1e-20) * SCALE


def spread(ids: Tensor, weights: Tensor) -> Tensor:
    """Each weight in its own expert's column, since the order of the slots is open."""
    return weights.new_zeros(len(ids), EXPERTS).scatter(1, ids, weights)


def time_us(function: Chain, logits: Tensor, bias: Tensor) -> float:
    agrees = torch.isclose(spread(*function(logits, bias)), spread(*chain(logits, bias)), rtol=1e-4)
    # Two keys within rounding of each other may change places.
    if (~agrees.all(dim=1)).sum() > len(logits) // 1000:
        sys.exit("a compiled chain disagrees with eager PyTorch")
    return graph_us([partial(function, logits, bias)] * CALLS_IN_A_GRAPH)


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, us for one call")
    print(f"{'T':>6}{'eager':>10}{'Inductor':>10}{'moefuse':>10}{'vs eager':>10}{'vs Ind.':>10}")
    for tokens in TOKEN_COUNTS:
        torch.compiler.reset()
        logits = torch.randn(tokens, EXPERTS, device="cuda")
        bias = torch.randn(EXPERTS, device="cuda") / 10
        before = moefuse.fusion_counts().get("routing", 0)
        compiled = (torch.compile(chain, backend=name) for name in ("inductor", "moefuse"))
        eager, inductor, fused = (time_us(f, logits, bias) for f in (chain, *compiled))
        if moefuse.fusion_counts().get("routing", 0) == before:
            sys.exit("the chain was not fused; the `moefuse` logger gives the reason at level INFO")
        times = "".join(f"{time:>10.2f}" for time in (eager, inductor, fused))
        print(f"{tokens:>6}{times}{eager / fused:>9.1f}x{inductor / fused:>9.1f}x", flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU, and PyTorch finds none")
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        main()
