"""The less usual options, against formulas written in PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import moefuse
from small_layer import ROUTING, make_layer, make_weights, needs_gpu, randn, tokens

E, K, H, WIDTH = 4, 2, 96, 64
X = randn(6, H)
IDS = torch.arange(12).reshape(6, K) % E
WEIGHTS = randn(6, K, seed=1)
GATE_UP = randn(E, 2 * WIDTH, H, seed=2) / 2
DOWN = randn(E, H, WIDTH, seed=3) / 8
ROUTER = randn(E, H, seed=4) / 8
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def swiglu(both):
    return functional.silu(both[..., :WIDTH]) * both[..., WIDTH:]


def expected(gate_up=GATE_UP, down=DOWN, activation=swiglu, ids=IDS, weights=WEIGHTS):
    both = torch.einsum("th,tkih->tki", X.double(), gate_up.double()[ids])
    return torch.einsum("tki,tkhi,tk->th", activation(both), down.double()[ids], weights.double())


def assert_close(result, reference):
    assert (torch.as_tensor(result) - reference).norm() < 1e-5 * reference.norm()


def situ(gate):
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate)


@pytest.mark.parametrize(
    ("name", "gate", "up"),
    [
        ("geglu", functional.gelu, torch.clone),
        ("geglu_tanh", lambda gate: functional.gelu(gate, approximate="tanh"), torch.clone),
        ("situ", situ, lambda up: 25 * torch.tanh(up / 25)),
    ],
)
def test_gated_activations(name, gate, up):
    y = moefuse.Experts(GATE_UP, DOWN, moefuse.Activation(name))(X, IDS, WEIGHTS)
    assert_close(y, expected(activation=lambda v: gate(v[..., :WIDTH]) * up(v[..., WIDTH:])))


def test_squared_relu_with_the_weight_on_the_input():
    up = GATE_UP[:, :WIDTH]
    experts = moefuse.Experts(up, DOWN, moefuse.Activation("relu2"), weight_on_input=True)
    reference = expected(up, activation=lambda v: v.relu() ** 2, weights=WEIGHTS**2)
    assert_close(experts(X, IDS, WEIGHTS.abs()), reference)


def test_identity_experts():
    experts = moefuse.Experts(GATE_UP, DOWN, identity_experts=E)
    assert_close(experts(X, IDS + E, WEIGHTS), X * WEIGHTS.sum(1, keepdim=True))


def test_interleaved_and_transposed_weights_are_borrowed():
    stored = torch.stack(GATE_UP.mT.chunk(2, dim=2), dim=3).flatten(2).contiguous()
    stored_down = DOWN.mT.contiguous()
    experts = moefuse.Experts(stored.mT, stored_down.mT, interleaved=True)
    stored_down *= 2
    assert_close(experts(X, IDS, WEIGHTS), 2 * expected())


def four_bit(like, values, seed):
    """Packed codes, E8M0 scales, and the weights that they stand for."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(16, like.shape, generator=generator)
    scales = torch.randint(122, 126, like[..., ::32].shape, generator=generator)
    weights = values[codes] * 2.0 ** (scales - 127).repeat_interleave(32, dim=2)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), scales.byte(), weights


@pytest.mark.parametrize(
    ("name", "pack", "scale"),
    [
        ("mxfp4", torch.Tensor.numpy, torch.Tensor.numpy),
        ("mxfp4", lambda t: t.view(torch.int8), lambda t: t.view(torch.float8_e8m0fnu)),
        ("mxfp4", lambda t: t.view(torch.float4_e2m1fn_x2), torch.clone),
        ("int4", lambda t: t.view(torch.int32), lambda t: (2.0 ** (t - 127.0)).bfloat16()),
    ],
)
def test_four_bit_weights(name, pack, scale):
    values = E2M1 if name == "mxfp4" else torch.arange(-8, 8)
    gate_up, down = four_bit(GATE_UP, values, 1), four_bit(DOWN, values, 2)
    scales = {"gate_up_scale": scale(gate_up[1]), "down_scale": scale(down[1])}
    experts = moefuse.Experts(pack(gate_up[0]), pack(down[0]), **scales, format=name)
    assert_close(experts(X, IDS, WEIGHTS), expected(gate_up[2], down[2]))


@pytest.mark.parametrize(
    "pack", [torch.clone, lambda t: (t.int() + 128).byte(), lambda t: (t ^ -128).view(torch.int32)]
)
def test_eight_bit_integers(pack):
    scales = [matrix.abs().amax(2, keepdim=True) / 127 for matrix in (GATE_UP, DOWN)]
    codes = [
        (matrix / scale).round().char()
        for matrix, scale in zip((GATE_UP, DOWN), scales, strict=True)
    ]
    experts = moefuse.Experts(
        *map(pack, codes), gate_up_scale=scales[0], down_scale=scales[1], format="int8"
    )
    assert_close(experts(X, IDS, WEIGHTS), expected(*map(torch.mul, codes, scales)))


def nibbles_like(matrix, seed):
    generator = torch.Generator().manual_seed(seed)
    nibbles = torch.randint(16, matrix.shape, generator=generator)
    return nibbles, (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte(), generator


def with_zero_points():
    arguments, values = {"format": "int4"}, []
    for seed, (name, matrix) in enumerate({"gate_up": GATE_UP, "down": DOWN}.items()):
        nibbles, arguments[name], generator = nibbles_like(matrix, seed)
        points = torch.randint(16, (*matrix.shape[:2], matrix.shape[2] // 32), generator=generator)
        scales = (torch.randn(points.shape, generator=generator) / 50).half()
        arguments |= {f"{name}_scale": scales, f"{name}_zero_point": points.byte()}
        values.append(
            (nibbles - points.repeat_interleave(32, 2)) * scales.double().repeat_interleave(32, 2)
        )
    return arguments, values


def in_nvfp4():
    arguments, values = {"format": "nvfp4"}, []
    for parts, (name, matrix) in enumerate({"down": DOWN, "gate_up": GATE_UP}.items(), 1):
        nibbles, arguments[name], generator = nibbles_like(matrix, parts)
        scales = (448 * torch.rand(matrix[..., ::16].shape, generator=generator)).to(
            torch.float8_e4m3fn
        )
        globals_ = torch.rand(E, parts, generator=generator) / 3000
        arguments |= {f"{name}_scale": scales, f"{name}_global_scale": globals_.squeeze(1)}
        by_row = globals_.double().repeat_interleave(matrix.shape[1] // parts, 1)[..., None]
        values.insert(0, E2M1[nibbles] * scales.double().repeat_interleave(16, 2) * by_row)
    return arguments, values


@pytest.mark.parametrize("make", [with_zero_points, in_nvfp4])
def test_zero_points_and_global_scales(make):
    arguments, values = make()
    experts = moefuse.Experts(**arguments)
    assert_close(experts(X, IDS, WEIGHTS), expected(*values))


@pytest.mark.parametrize(
    ("make", "name", "change", "message"),
    [
        (with_zero_points, "down_zero_point", lambda _: None, "every projection"),
        (with_zero_points, "down_zero_point", lambda t: t[:, 1:], "shape of the scales"),
        (with_zero_points, "down_zero_point", lambda t: t.int(), "dtype uint8"),
        (with_zero_points, "down_zero_point", lambda t: t.repeat(1, 2, 1)[:, ::2], "the strides"),
        (in_nvfp4, "down_global_scale", lambda _: None, "one for each expert"),
        (in_nvfp4, "down_global_scale", lambda t: t.half(), "dtype float32"),
        (in_nvfp4, "gate_up_global_scale", lambda t: t[1:], "shape"),
        (in_nvfp4, "gate_up_scale", lambda t: t.float(), "the scales of nvfp4"),
        (in_nvfp4, "down_scale", lambda t: t[:, :, ::2].contiguous(), "shape .*columns/16"),
    ],
)
def test_what_does_not_fit_a_format_is_refused(make, name, change, message):
    arguments, _ = make()
    with pytest.raises(ValueError, match=f"{name}: expected .*{message}"):
        moefuse.Experts(**arguments | {name: change(arguments[name])})


def layer_of(router=ROUTER, **options):
    return moefuse.Layer(router, moefuse.Routing(E, K), moefuse.Experts(GATE_UP, DOWN), **options)


def test_table_router_input_expert_scale_and_shared_gate():
    router, router_input = randn(E, 32, seed=5), randn(6, 32, seed=6) / 4
    scale, gate = randn(E, seed=7), randn(1, H, seed=8) / 8
    shared = moefuse.Experts(GATE_UP[:1], DOWN[:1])
    layer = layer_of(router, shared=shared, shared_gate=gate, expert_scale=scale, expert_table=IDS)
    token_ids = torch.tensor([5, 0, 0, 3, 2, 1])
    y = layer(
        X.view(2, 3, H), router_input=router_input.view(2, 3, 32), token_ids=token_ids.view(2, 3)
    )

    ids = IDS[token_ids]
    weights = (router_input @ router.T).softmax(1).gather(1, ids) * scale[ids]
    from_shared = expected(ids=0 * ids[:, :1], weights=torch.sigmoid(X @ gate.T))
    assert_close(y.view(6, H), expected(ids=ids, weights=weights) + from_shared)


@pytest.mark.parametrize("place", [torch.clone, lambda tensor: tensor.numpy().copy()])
def test_record_replay_and_counts(place):
    layer = layer_of(selection_bias=torch.tensor([[9.0, 5, 0, 0], [0, 0, 5, 9]]))
    x, bias_rows = place(X), place(torch.tensor([0, 1, 1, 1, 1, 0]))
    ids, weights, counts = place(IDS.int()), place(WEIGHTS), place(torch.zeros(E).long())
    y = layer(x, bias_rows=bias_rows, record=(ids, weights), counts=counts)
    assert ids.tolist() == [[0, 1], *[[3, 2]] * 4, [0, 1]]
    assert counts.tolist() == [2, 2, 4, 4]
    assert np.array_equal(layer.route(x, bias_rows=bias_rows)[1], weights)
    assert np.array_equal(layer(x, replay=ids), y)
    assert not np.array_equal(layer(x), y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moefuse.Experts(GATE_UP, DOWN, format="nf4"), "format: .* got 'nf4'"),
        (
            lambda: moefuse.Experts(GATE_UP, DOWN, format="int4"),
            "gate_up: .*int4 values.* got float32",
        ),
        (lambda: moefuse.Experts(GATE_UP.byte(), DOWN.byte()), "gate_up: .*format.* got uint8"),
        (lambda: layer_of(expert_table=IDS)(X), "token_ids: .* got none"),
        (lambda: layer_of()(X, record=IDS), "record: expected a pair"),
        (lambda: layer_of()(X, counts=np.broadcast_to(0, E)), "counts: .* read-only"),
        (lambda: layer_of()(X, replay=IDS.tolist()), "replay: .* got list"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@needs_gpu
def test_routing_is_recorded_and_replayed_in_a_cuda_graph():
    layer, x = make_layer(make_weights(torch.Tensor.cuda)), tokens(40).cuda()
    ids, weights = (torch.zeros_like(part) for part in layer.route(x))
    counts = torch.zeros(ROUTING.num_experts, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        recorded = layer(x, record=(ids, weights), counts=counts)
        replayed = layer(x, replay=ids)
    for _ in range(2):
        x.neg_()
        counts.zero_()
        graph.replay()
        assert torch.equal(recorded, layer(x))
        assert torch.equal(replayed, recorded)
        assert all(map(torch.equal, (ids, weights), layer.route(x)))
        assert torch.equal(counts, ids.flatten().bincount(minlength=len(counts)))
