"""NCCL, symmetric memory and DeepGEMM's interface, with one rank."""

import pytest
import torch
import torch.distributed as dist

import moefuse
from small_layer import (
    ROUTING,
    make_experts,
    make_layer,
    make_weights,
    needs_gpu,
    on_hopper,
    randn,
    tokens,
)

pytestmark = needs_gpu

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 8, 2, 1024, 512, 200


@pytest.fixture(scope="module")
def group():
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    yield dist.group.WORLD
    dist.destroy_process_group()


def spread_layer(weights, group, **options):
    router, bias = weights["router_weight"], weights["selection_bias"]
    return moefuse.Layer(router, ROUTING, make_experts(weights), bias, group=group, **options)


@pytest.mark.parametrize(
    "max_tokens", [None, pytest.param(300, marks=on_hopper)], ids=["nccl", "symmetric-memory"]
)
def test_both_paths_give_the_bits_of_a_plain_layer(group, max_tokens):
    weights = make_weights(torch.Tensor.cuda)
    layer = spread_layer(weights, group, max_tokens=max_tokens)
    with torch.cuda.stream(torch.cuda.Stream()):
        for count in (1, 0, 300):
            x = tokens(count).cuda()
            assert torch.equal(layer(x), make_layer(weights)(x))
    layer.check()


@on_hopper
def test_the_fast_path_is_captured_and_has_a_limit(group):
    weights, x = make_weights(torch.Tensor.cuda), tokens(9).cuda()
    layer = spread_layer(weights, group, max_tokens=300)
    with pytest.raises(ValueError, match="at most max_tokens = 300 tokens, got 301"):
        layer(tokens(301).cuda())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    for _ in range(2):
        x.neg_()
        graph.replay()
        assert torch.equal(y, make_layer(weights)(x))


def operands():
    def weights(rows, depth, seed):
        scales = (1 + randn(EXPERTS, rows // 128, depth // 128, seed=seed).abs()) * 2 / depth**0.5
        codes = randn(EXPERTS, rows, depth, seed=seed + 1).to(torch.float8_e4m3fn)
        return codes.cuda(), scales.cuda()

    shares, ids = randn(TOKENS, EXPERTS, seed=5).softmax(1).cuda().topk(TOP_K)
    ids[::7, 1] = -1
    x = randn(TOKENS, HIDDEN, seed=6).bfloat16().cuda()
    return x, ids, shares, weights(2 * WIDTH, HIDDEN, 1), weights(HIDDEN, WIDTH, 3)


def program(deep_gemm, group):
    """As it would be written for sgl-deep-gemm."""
    x, ids, shares, l1, l2 = operands()
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(group, EXPERTS, 256, TOP_K, HIDDEN, WIDTH)
    l1, l2 = deep_gemm.transform_weights_for_mega_moe_sm90(l1, l2)
    groups = x.float().view(TOKENS, -1, 128)
    scales = groups.abs().amax(-1) / 448
    buffer.x[:TOKENS].copy_((groups / scales[..., None]).view(x.shape).to(torch.float8_e4m3fn))
    buffer.x_sf[:TOKENS].copy_(scales)
    buffer.topk_idx[:TOKENS].copy_(ids)
    buffer.topk_weights[:TOKENS].copy_(shares)
    y, received = torch.empty_like(x), ids.new_zeros(EXPERTS, dtype=torch.int32)
    deep_gemm.fp8_mega_moe(
        y, l1, l2, buffer, cumulative_local_expert_recv_stats=received, activation_clamp=10.0
    )
    torch.cuda.synchronize()
    buffer.destroy()
    return y.double(), received


@on_hopper
def test_a_deep_gemm_program_runs_with_another_import(group):
    from moefuse.compat import deep_gemm

    x, ids, shares, l1, l2 = operands()
    clamped = moefuse.Activation(clamp=10.0)
    precise = moefuse.Experts(l1[0], l2[0], clamped, l1[1], l2[1], precise=True)(x, ids, shares)
    y, received = program(deep_gemm, group)
    assert (y - precise).norm() < 0.06 * precise.double().norm()
    assert received.tolist() == ids[ids >= 0].bincount().tolist()


@on_hopper
def test_deep_gemm_itself_gives_matching_output(group):
    from moefuse.compat import deep_gemm

    ours, theirs = (
        program(module, group) for module in (deep_gemm, pytest.importorskip("deep_gemm"))
    )
    # Each rounds the intermediate to FP8 in its own groups, which costs each about 2.7%.
    assert (ours[0] - theirs[0]).norm() < 0.05 * theirs[0].norm()
    assert torch.equal(ours[1], theirs[1])


@on_hopper
@pytest.mark.parametrize("swap", ["0", "1"])
@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "swigluoai"}, {"alpha": 1.702, "up_bias": 1.0, "clamp": 7.0}),
        ({"activation_alpha": 1.5, "activation_up_bias": 0.5}, {"alpha": 1.5, "up_bias": 0.5}),
    ],
)
def test_parameterised_swiglu(group, monkeypatch, swap, options, activation):
    from moefuse.compat import deep_gemm

    monkeypatch.setenv("MOEFUSE_SWAP_AB", swap)
    x, ids, shares, l1, l2 = operands()
    name = options.get("activation", "swiglu")
    sizes = EXPERTS, 256, TOP_K, HIDDEN, WIDTH
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(group, *sizes, activation=name)
    fields = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    deep_gemm.mega_moe_pre_dispatch_sm90(x, ids, shares, *fields, TOKENS, routed_scaling_factor=2.0)
    y = torch.empty_like(x)
    deep_gemm.fp8_mega_moe(y, l1, l2, buffer, **options)
    plain = moefuse.Experts(l1[0], l2[0], moefuse.Activation(**activation), l1[1], l2[1])
    assert torch.equal(y, plain(x, ids, 2 * shares))
    with pytest.raises(ValueError, match="at most the buffer's 256 tokens, got 400"):
        deep_gemm.fp8_mega_moe(y.repeat(2, 1), l1, l2, buffer, **options)
