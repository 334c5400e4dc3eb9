"""What engines pass: logits, padding rows, a share of the experts, and gate and up apart."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import moefuse
from small_layer import (
    ROUTING,
    WIDTH,
    E,
    H,
    K,
    make_experts,
    make_layer,
    make_weights,
    needs_gpu,
    randn,
    same,
    tokens,
    values,
)


def test_logits_give_the_bits_of_route_and_then_experts(place):
    weights, x, logits = make_weights(place), place(tokens(6)), place(randn(6, E).bfloat16())
    experts, bias = make_experts(weights), weights["selection_bias"]
    layer = moefuse.Layer(None, ROUTING, experts, bias)
    choice = moefuse.route(logits, ROUTING, bias)
    assert same(layer(x, logits=logits), experts(x, *choice))
    assert same(layer.route(x, logits=logits)[1], choice[1])


def test_skipped_rows_are_zeros_under_leading_axes(place):
    weights = make_weights(place)
    layer, x = make_layer(weights), tokens(6).view(2, 3, H)
    skip = torch.tensor([[False, True, False], [True, False, False]])
    choice = layer.route(place(x))
    expected = values(layer(place(x))).masked_fill(skip[..., None], 0)
    x[skip] = torch.nan
    counts = place(torch.zeros(E, dtype=torch.int64))
    assert same(layer(place(x), skip=place(skip), counts=counts), expected)
    assert values(counts).sum() == 4 * K
    assert same(make_experts(weights)(place(x), *choice, skip=place(skip)), expected)


def test_shards_add_up_to_the_scaled_layer(place):
    weights, x = make_weights(), place(tokens(6, dtype=torch.float32))
    router = [place(weights.pop(name)) for name in ("router_weight", "selection_bias")]
    total = 0
    for own in (slice(0, E, 2), slice(1, E, 2)):
        table = torch.full((E,), -1, dtype=torch.int32)
        table[own] = torch.arange(E // 2, dtype=torch.int32)
        held = {name: place(weight[own].contiguous()) for name, weight in weights.items()}
        experts = make_experts(held, expert_map=place(table), output_scale=3)
        total += values(moefuse.Layer(router[0], ROUTING, experts, router[1])(x))
    expected = 3 * values(make_layer(make_weights(place))(x))
    torch.testing.assert_close(total, expected, rtol=1e-5, atol=1e-5)


def test_gate_and_up_apart_give_the_same_bits(place):
    weights, x = make_weights(), place(tokens(6))
    joined = make_weights(place)
    gate, up = (place(part.contiguous()) for part in weights["gate_up"].split(WIDTH, 1))
    scales = [place(part.contiguous()) for part in weights["gate_up_scale"].split(1, 1)]
    apart = make_experts(
        joined | {"gate_up": gate, "gate_up_scale": scales[0]}, up=up, up_scale=scales[1]
    )
    layer = make_layer(joined)
    assert same(apart(x, *layer.route(x)), layer(x))


def test_what_cannot_be_honoured_is_refused_by_name():
    weights, x, logits = make_weights(), tokens(3), randn(3, E)
    experts, table = make_experts(weights), torch.arange(E, dtype=torch.int32)
    layer, headless = make_layer(weights), moefuse.Layer(None, ROUTING, experts)
    mapped = make_experts(weights, expert_map=table)
    one = {name: weight[:1] for name, weight in weights.items()}
    halves = weights | {name: weights[name].chunk(2, 1)[0] for name in ("gate_up", "gate_up_scale")}

    def with_shared(routed, **options):
        return moefuse.Layer(None, ROUTING, routed, shared=make_experts(one, **options))

    for name, attempt in [
        ("logits", lambda: headless(x)),
        ("logits", lambda: layer(x, logits=logits)),
        ("logits", lambda: headless(x, logits=logits[:, 1:])),
        ("router_input", lambda: headless(x, logits=logits, router_input=x)),
        ("logit_bias", lambda: moefuse.Layer(None, ROUTING, experts, logit_bias=logits[0])),
        ("skip", lambda: layer(x, skip=torch.zeros(3, dtype=torch.uint8))),
        ("skip", lambda: layer(x, skip=torch.zeros(3, dtype=torch.int32))),
        ("skip", lambda: layer(x, skip=torch.zeros(4, dtype=torch.bool))),
        ("expert_map", lambda: make_experts(weights, expert_map=table.long())),
        (
            "num_experts",
            lambda: moefuse.Layer(None, ROUTING, make_experts(weights, expert_map=table[1:])),
        ),
        ("identity_experts", lambda: make_experts(weights, expert_map=table, identity_experts=1)),
        ("shared", lambda: with_shared(mapped)),
        ("shared.expert_map", lambda: with_shared(experts, expert_map=table)),
        ("shared.output_scale", lambda: with_shared(experts, output_scale=2)),
        ("output_scale", lambda: make_experts(weights, output_scale=torch.inf)),
        ("up_scale", lambda: make_experts(halves, up=halves["gate_up"])),
        ("up_scale", lambda: make_experts(weights, up_scale=weights["gate_up_scale"])),
        ("dtype", lambda: layer.warm(torch.int32)),
        ("top_k", lambda: experts.warm(0)),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            attempt()


@pytest.mark.parametrize("dtype", ["float16", torch.float16, np.float16, np.dtype("float16")])
def test_warm_takes_any_frameworks_dtype(dtype):
    weights, x = make_weights(), tokens(3, dtype=torch.float16)
    layer, experts = make_layer(weights), make_experts(weights)
    layer.warm(dtype)
    experts.warm(K, dtype)
    assert same(experts(x, *layer.route(x)), layer(x))


def calls_after_warming():
    cache = Path(os.environ["MOEFUSE_CACHE_DIR"])
    experts = make_experts(make_weights(torch.Tensor.cuda))
    layer = moefuse.Layer(None, ROUTING, experts)
    layer.warm()
    experts.warm(K)
    compiled = set(cache.rglob("*"))
    assert compiled
    for count, dtype in [(1, torch.float32), (30, torch.bfloat16), (20_000, torch.float16)]:
        x, logits = tokens(count).cuda(), randn(count, E).to("cuda", dtype)
        skip = torch.arange(count, device="cuda") % 3 == 1
        choice = layer.route(x, logits=logits)
        assert same(layer(x, logits=logits, skip=skip), experts(x, *choice) * ~skip[:, None])
    assert set(cache.rglob("*")) == compiled


@needs_gpu
def test_nothing_compiles_after_warm(tmp_path):
    program = f"import {Path(__file__).stem} as test; test.calls_after_warming()"
    environment = os.environ | {"MOEFUSE_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment, check=True
    )
