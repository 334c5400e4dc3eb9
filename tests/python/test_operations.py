import math

import pytest
import torch

import float64
import moefuse
from small_layer import (
    HAS_OTHER_KERNEL,
    ROUTING,
    WIDTH,
    E,
    H,
    K,
    make_experts,
    make_layer,
    make_weights,
    randn,
    same,
    tokens,
    values,
)


def assert_like(result, source, dtype, shape):
    assert type(result) is type(source)
    assert result.device == source.device
    assert str(result.dtype).removeprefix("torch.") == dtype
    assert tuple(result.shape) == shape


def assert_accurate(y, weights, x, ids, shares):
    if getattr(y, "is_cuda", False) and not HAS_OTHER_KERNEL:
        expected = float64.experts(weights, x, ids, shares, rounding=float64.through_fp8)
        assert float64.worst_error(y, expected) < 6e-2
    else:
        assert float64.worst_error(y, float64.experts(weights, x, ids, shares)) < 1e-2


def test_route(place):
    logits, bias = place(randn(33, E)), place(randn(E, seed=1) / 8)
    ids, shares = moefuse.route(logits, ROUTING, selection_bias=bias)

    assert_like(ids, logits, "int32", (33, K))
    assert_like(shares, logits, "float32", (33, K))
    expected_ids, expected_shares = float64.choice(logits, bias)
    assert same(ids, expected_ids)
    torch.testing.assert_close(values(shares), expected_shares, rtol=3e-6, atol=0)


def test_experts(place):
    weights, x = make_weights(place), place(tokens(9))
    ids, shares = torch.arange(9 * K).view(9, K) % E, randn(9, K).abs()
    y = make_experts(weights)(x, place(ids), place(shares))

    assert_like(y, x, "bfloat16", (9, H))
    assert_accurate(y, weights, x, ids, shares)


def test_layer(place):
    weights, x = make_weights(place), place(tokens(33))
    y = make_layer(weights)(x)

    assert_like(y, x, "bfloat16", (33, H))
    logits = values(x) @ values(weights["router_weight"]).T
    assert_accurate(y, weights, x, *float64.choice(logits, weights["selection_bias"]))


def test_layer_is_its_router_then_its_experts(place):
    weights, x = make_weights(place), place(tokens(33))
    layer = make_layer(weights)
    ids, shares = layer.route(x)

    assert_like(ids, x, "int32", (33, K))
    assert_like(shares, x, "float32", (33, K))
    assert same(make_experts(weights)(x, ids, shares), layer(x))


def test_out_is_filled_and_returned(place):
    layer, x = make_layer(make_weights(place)), place(tokens(5))
    expected = layer(x)
    out = place(torch.full((5, H), math.nan, dtype=torch.bfloat16))

    assert layer(x, out=out) is out
    assert same(out, expected)
    assert layer(x, out=x) is x
    assert same(x, expected)


def test_no_tokens(place):
    layer, x = make_layer(make_weights(place)), place(tokens(0))
    assert_like(layer(x), x, "bfloat16", (0, H))
    assert_like(layer.route(x)[0], x, "int32", (0, K))


def test_column_slice(place):
    layer = make_layer(make_weights(place))
    wide = place(torch.cat([tokens(5, seed=1), tokens(5)], dim=1))
    assert same(layer(wide[:, H:]), layer(place(tokens(5))))


def test_leading_axes(place):
    weights, rows = make_weights(place), place(tokens(6))
    layer, x = make_layer(weights), rows.reshape(2, 3, H)
    expected = layer(rows).reshape(2, 3, H)

    assert same(layer(x), expected)
    assert same(layer(x[:, -1:]), expected[:, -1:])
    assert same(make_experts(weights)(x, *layer.route(x)), expected)


# The rest change the layer, and so stay on the CPU.


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_output_has_the_dtype_of_x(dtype):
    weights, x = make_weights(), tokens(5, dtype=dtype)
    layer = make_layer(weights)
    y, (ids, shares) = layer(x), layer.route(x)
    assert y.dtype == dtype
    assert_accurate(y, weights, x, ids, shares)


def test_every_routing_option():
    routing = moefuse.Routing(
        num_experts=6,
        top_k=2,
        score="sqrt_softplus",
        normalize=True,
        norm_min=8.0,
        norm_eps=2.0,
        scale=5.0,
        num_groups=3,
        top_groups=1,
        group_top=1,
    )
    # The first group has the best score, and the second has the best sum.
    scores = torch.tensor([[1.0, 4.0, 3.0, 3.0, 1.0, 1.0]], dtype=torch.float64)
    ids, shares = moefuse.route(scores.square().expm1().log().float(), routing)
    assert ids.tolist() == [[1, 0]]
    assert shares[0].tolist() == pytest.approx([2.0, 0.5], rel=3e-6)


@pytest.mark.parametrize("clamp_after", [False, True])
def test_every_experts_option(clamp_after):
    def activation(gate, up):
        gate = gate if clamp_after else gate.clamp(max=0.75)
        gated = gate * (1.702 * gate).sigmoid()
        return (gated.clamp(max=0.75) if clamp_after else gated) * (up.clamp(-0.75, 0.75) + 1)

    weights, x = make_weights(), tokens(5)
    biases = {"gate_up_bias": randn(E, 2 * WIDTH), "down_bias": randn(E, H, seed=1) / 4}
    experts = make_experts(
        weights,
        activation=moefuse.Activation("swigluoai", clamp=0.75, clamp_after=clamp_after),
        precise=True,
        **biases,
    )
    ids, shares = torch.arange(5 * K, dtype=torch.int32).view(5, K) % E, randn(5, K).abs()
    expected = float64.experts(weights | biases, x, ids, shares, activation)
    assert float64.worst_error(experts(x, ids, shares), expected) < 1e-2


def test_every_layer_option():
    weights, x, logit_bias = make_weights(), tokens(9), randn(E, seed=7)
    shared = {name: weight[:1] for name, weight in weights.items()}
    layer = moefuse.Layer(
        weights["router_weight"],
        ROUTING,
        make_experts(weights),
        selection_bias=weights["selection_bias"],
        logit_bias=logit_bias,
        shared=make_experts(shared),
    )
    logits = values(x) @ values(weights["router_weight"]).T + logit_bias
    expected = float64.experts(weights, x, *float64.choice(logits, weights["selection_bias"]))
    expected += float64.experts(shared, x, torch.zeros(9, 1, dtype=torch.int64), torch.ones(9, 1))
    assert float64.worst_error(layer(x), expected) < 1e-2
