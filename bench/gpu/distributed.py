"""Checks both paths of a layer that spans this machine's GPUs against one GPU, and times them.

Start it with torchrun, with one process for each GPU.
"""

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

import moefuse
from contenders import moefuse_experts, moefuse_layer, routing_of
from timing import graph_us
from workload import Workload, parse_shape

EAGER_CALLS = 10


def spread_layer(work: Workload, max_tokens: int | None) -> moefuse.Layer:
    own = moefuse.experts_of(dist.group.WORLD, work.shape.experts)
    experts = moefuse_experts(replace(work, gate_up=work.gate_up.of(own), down=work.down.of(own)))
    return moefuse.Layer(
        work.router, routing_of(work), experts, group=dist.group.WORLD, max_tokens=max_tokens
    )


def eager_us(call: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(EAGER_CALLS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / EAGER_CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="deepseek-v3", help="a name, or HxIxExK")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 512, 4096])
    options = parser.parse_args()

    work = Workload.random(parse_shape(options.shape), "fp8")
    alone = moefuse_layer(work)
    general, fast = spread_layer(work, None), spread_layer(work, max(options.tokens))
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} x {torch.cuda.get_device_name()}, us for one call")
        print(f"{'T per rank':>12}{'one GPU':>12}{'fast':>12}{'general':>12}")
    for tokens in options.tokens:
        # Each rank gets other tokens.
        inputs = work.inputs(tokens).roll(dist.get_rank(), dims=2)
        expected = alone(inputs[0])
        for name, layer in (("general", general), ("fast", fast)):
            if not torch.equal(layer(inputs[0]), expected):
                raise ArithmeticError(f"the {name} path differs from one GPU at {tokens} tokens")
        times = [graph_us([partial(layer, x) for x in inputs]) for layer in (alone, fast)]
        fast.check()
        slowest = torch.tensor([*times, eager_us(partial(general, inputs[0]))], device="cuda")
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            print(f"{tokens:>12}" + "".join(f"{us:>12.1f}" for us in slowest.tolist()), flush=True)


if __name__ == "__main__":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        main()
    dist.destroy_process_group()
