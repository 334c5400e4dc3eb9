"""Times on the device, and the card's own limits."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

REPLAYS = 7
ROUNDS = 3


def graph_us(calls: Sequence[Callable[[], object]], rest_seconds: float = 0.0) -> float:
    """The median time of one call, over replays of a CUDA graph that holds them all.

    Long products run the card into its power limit. A rest gives every round the same start,
    and the rounds even out the clock, which the limit moves by a tenth from one to the next.
    """
    calls[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()

    def replay(times: int) -> list[float]:
        # The first replay is not timed, so the others are queued behind a busy card.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return [marks[i].elapsed_time(marks[i + 1]) * 1e3 for i in range(times)]

    replay(0)
    times = []
    for _ in range(ROUNDS):
        time.sleep(rest_seconds)
        times += replay(REPLAYS)
    return statistics.median(times) / len(calls)


def host_us(call: Callable[[], object]) -> float:
    """The median time that one call keeps the host, in bursts too short to fill the queue."""
    call()
    bursts = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        bursts.append((time.perf_counter() - start) / 100 * 1e6)
    return statistics.median(bursts)


def read_bytes_per_second() -> float:
    data = torch.rand(1 << 30, device="cuda")
    return data.nbytes / graph_us([data.sum]) * 1e6


def flops_per_second(dtype: torch.dtype) -> float:
    side = 8192
    a, b = torch.randn(2, side, side, device="cuda").to(dtype).unbind()
    one = torch.ones((), device="cuda")

    def product() -> torch.Tensor:
        if dtype == torch.bfloat16:
            return a @ b.T
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    return 2 * side**3 / graph_us([product], rest_seconds=0.25) * 1e6
