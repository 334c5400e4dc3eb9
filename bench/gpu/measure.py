"""The measurements. Each runs in a process of its own, and yields its results one by one."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import moefuse
from contenders import CONTENDERS, moefuse_experts, moefuse_layer, route, whole_layer
from suites import SUITES
from timing import flops_per_second, graph_us, host_us, read_bytes_per_second
from workload import SHAPES, Workload, parse_shape

Record = dict[str, Any]

# FP8 activations cost about 4.3%. A contender past its bound computed something else.
MAX_FP8_ERROR = 0.06
MAX_BF16_ERROR = 0.01
TOKENS_PER_REST_SECOND = 16384
ROUTE_CASES = [
    moefuse.Routing(128, 8, score="softmax", normalize=True),
    moefuse.Routing(256, 6, score="sqrt_softplus", normalize=True),
    moefuse.Routing(256, 8, score="sigmoid", normalize=True),
]


def card() -> Iterator[Record]:
    yield {
        "name": torch.cuda.get_device_name(),
        "bytes_per_second": read_bytes_per_second(),
        "fp8_flops_per_second": flops_per_second(torch.float8_e4m3fn),
        "bf16_flops_per_second": flops_per_second(torch.bfloat16),
    }


def layers(
    contender: str, suite_name: str, shapes: list[str], batches: list[int], routings: list[str]
) -> Iterator[Record]:
    suite = SUITES[suite_name]
    if suite.architecture and contender == "moefuse":
        os.environ["MOEFUSE_ARCH"] = suite.architecture
    for name in shapes:
        work = Workload.random(parse_shape(name), suite.format)
        bound = MAX_FP8_ERROR if work.format.has_fp8_activations else MAX_BF16_ERROR
        experts = CONTENDERS[contender](work, max(batches))
        for routing in routings:
            bias = work.logit_bias(routing)
            layer = whole_layer(work, experts, bias)
            for tokens in batches:
                inputs = work.inputs(tokens)
                calls = [
                    partial(experts, x, *route(work, x, bias))
                    if routing == "given"
                    else partial(layer, x)
                    for x in inputs
                ]
                error = work.error(inputs[0], calls[0](), bias)
                if not error < bound:
                    raise ArithmeticError(f"{error:.1%} off on {name} at {tokens} tokens")
                yield {
                    "contender": contender,
                    "suite": suite_name,
                    "shape": name,
                    "routing": routing,
                    "tokens": tokens,
                    "us": graph_us(calls, tokens / TOKENS_PER_REST_SECOND),
                    "error": error,
                    "experts_touched": work.experts_touched(inputs, bias),
                }
        del work, experts, layer, calls
        torch.cuda.empty_cache()


def route_alone() -> Iterator[Record]:
    for routing in ROUTE_CASES:
        score, experts, top_k = routing.score, routing.num_experts, routing.top_k
        bias = None if score == "softmax" else 0.01 * torch.randn(experts, device="cuda")
        for tokens in (1, 512, 4096, 16384):
            logits = torch.randn(tokens, experts, device="cuda")
            us = graph_us([partial(moefuse.route, logits, routing, bias)] * 16)
            yield {"score": score, "experts": experts, "top_k": top_k, "tokens": tokens, "us": us}


def overheads() -> Iterator[Record]:
    """The host's time for an eager call, and the scratch memory that it takes."""
    work = Workload.random(SHAPES["qwen3-30b"], "fp8")
    hidden, inner, _, top_k = work.shape
    layer, experts = moefuse_layer(work), moefuse_experts(work)
    for tokens in (1, 8, 64, 512, 4096, 16384):
        x = work.inputs(tokens)[0]
        us = host_us(partial(layer, x))
        # Hosts differ, and this too is one allocation and one launch.
        negation_us = host_us(x.neg)
        experts_us = host_us(partial(experts, x, *layer.route(x)))
        out = torch.empty_like(x)
        torch.cuda.reset_peak_memory_stats()
        us_with_out = host_us(partial(layer, x, out))
        workspace_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        yield {
            "tokens": tokens,
            "host_us": us,
            "host_us_with_out": us_with_out,
            "host_us_of_experts": experts_us,
            "host_us_of_negation": negation_us,
            "workspace_bytes": workspace_bytes,
            "workspace_bound": 3 * tokens * top_k * (hidden + inner) + 16_000_000,
        }
