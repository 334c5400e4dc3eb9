"""The spellings that torch.compile(backend="moefuse") sees through, and what it leaves alone."""

import logging

import pytest
import torch
import torch.nn.functional as F

import moefuse
from fusion_table import counting
from small_layer import randn

E, K, H = 12, 3, 32


def check(function, *arguments, fused, dynamic=False, **tolerance):
    with counting() as counts:
        result = torch.compile(function, backend="moefuse", fullgraph=True, dynamic=dynamic)(
            *arguments
        )
    torch.testing.assert_close(result, function(*arguments), **tolerance)
    assert {pattern: n for (pattern, outcome), n in counts.items() if outcome == "fused"} == fused
    return counts


def methods(logits, bias):
    scores = logits.float().sigmoid()
    ids = (scores + bias).topk(K).indices
    weights = scores.gather(1, ids)
    return ids, weights / weights.sum(1, keepdim=True) * 2.5


def functions_and_other_orders(logits, bias):
    scores = torch.sigmoid(logits.to(torch.float32))
    _, ids = torch.topk(torch.add(bias[None], scores), k=K, dim=-1)
    weights = torch.gather(scores, -1, ids)
    return 2.5 * torch.div(weights, torch.sum(weights, dim=-1).unsqueeze(-1)), ids.int()


def in_place_with_leading_axes(logits, bias):
    scores = logits.view(2, -1, E).float().sigmoid()
    ids = (scores + bias).argsort(dim=-1, descending=True)[..., :K]
    weights = scores.gather(2, ids)
    weights /= weights.sum(-1, keepdim=True)
    weights *= 2.5
    return weights.reshape(-1).half(), ids.reshape(-1, K)


def softplus_and_floor(logits, bias):
    scores = F.softplus(logits.float()) ** 0.5
    ids = (scores + bias).topk(K).indices
    weights = scores.gather(1, ids)
    return ids, weights / (weights.sum(-1, keepdim=True).clamp_min(4.0) + 0.5) / 3


def late_softmax(logits, bias):
    best, ids = logits.topk(K)
    return ids, best.softmax(-1, dtype=torch.float32)


def ranked_by_logits(logits, bias):
    best, ids = logits.topk(K)
    return ids, logits.float().softmax(1).gather(1, ids), best


def top_1(logits, bias):
    weights, ids = logits.float().softmax(-1).max(dim=-1)
    return ids, weights


def groups_by_their_best(logits, bias):
    scores = logits.float().softmax(-1)
    groups = scores.view(-1, 4, E // 4)
    best = groups.max(dim=-1).values
    keep = torch.zeros_like(best).scatter(1, best.topk(2).indices, 1)
    ids = groups.masked_fill(keep[..., None] == 0, -torch.inf).flatten(1).topk(K).indices
    return ids, scores.gather(1, ids)


def ids_are_read_early(logits, bias):
    scores = logits.float().sigmoid()
    ids = (scores + bias).topk(K).indices
    shifted = ids + 100
    weights = scores.gather(1, ids)
    return shifted, weights / weights.sum(1, keepdim=True) * 2.5


ROUTERS = [methods, functions_and_other_orders, in_place_with_leading_axes, softplus_and_floor]
ROUTERS += [late_softmax, ranked_by_logits, top_1, groups_by_their_best, ids_are_read_early]


@pytest.mark.parametrize("router", ROUTERS)
def test_spellings_of_a_router(router, device):
    logits, bias = randn(6, E).half().to(device), randn(E, seed=1).to(device)
    counts = check(router, logits, bias, fused={"routing": 1})
    assert len(counts) == 1


@pytest.mark.parametrize("tokens", [0, 1, K, E])
def test_a_match_does_not_depend_on_t(tokens, device):
    logits, bias = randn(tokens, E).half().to(device), randn(E, seed=1).bfloat16().to(device)
    check(methods, logits, bias, fused={"routing": 1}, dynamic=True)


def test_a_change_of_e_k_or_scale_compiles_again_and_a_change_of_t_does_not():
    def router(logits, k, scale):
        weights, ids = logits.softmax(-1).topk(k)
        return ids, weights * scale

    calls = [(5, 12, 3, 2.0), (9, 12, 3, 2.0), (5, 16, 3, 2.0), (5, 12, 4, 2.0), (5, 12, 3, 0.5)]
    with counting() as counts:
        compiled = torch.compile(router, backend="moefuse", fullgraph=True, dynamic=True)
        for tokens, experts, *rest in calls:
            logits = randn(tokens, experts)
            torch.testing.assert_close(compiled(logits, *rest), router(logits, *rest))
    assert counts == {("routing", "fused"): 4}


def test_a_bound_that_is_a_dynamic_integer_is_not_baked_in():
    def activation(gate, up, limit):
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    with counting() as counts:
        compiled = torch.compile(activation, backend="moefuse", fullgraph=True, dynamic=True)
        for limit in (2, 3):
            arguments = 4 * randn(5, H), 4 * randn(5, H, seed=1), limit
            torch.testing.assert_close(compiled(*arguments), activation(*arguments))
    assert counts == {("activation", "fused"): 2}


def masked_with_zero(logits):
    scores = logits.sigmoid() - 2
    best = scores.view(-1, 4, E // 4).topk(2).values.sum(-1)
    keep = torch.zeros_like(best).scatter(1, best.topk(2).indices, 1)
    mask = keep[..., None].expand(-1, 4, E // 4).reshape(-1, E).bool()
    return logits.sigmoid().gather(1, scores.masked_fill(~mask, 0.0).topk(K).indices)


def scores_are_returned(logits):
    scores = logits.softmax(-1)
    return scores, *scores.topk(K)


LOOKALIKES = {
    "masked with zero": masked_with_zero,
    "scores are returned": scores_are_returned,
    "smallest": lambda logits: logits.softmax(-1).topk(K, largest=False),
    "softmax over tokens": lambda logits: logits.softmax(0).topk(K),
    "top-k over tokens": lambda logits: logits.softmax(1).topk(K, dim=0),
    "float64": lambda logits: logits.double().softmax(-1).topk(K),
    "tanh": lambda logits: logits.tanh().topk(K),
    "a vocabulary": lambda logits: (logits.repeat(1, 100) + torch.arange(1200)).softmax(-1).topk(K),
    "five axes": lambda logits: logits.view(1, 2, 2, 3, E).softmax(-1).topk(K),
    "scalars": lambda logits: logits[0, 0].softmax(0).sum(0) + logits[0, 1].topk(1).values,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay_with_pytorch(name):
    check(LOOKALIKES[name], randn(E, E), fused={}, rtol=0, atol=0)


def test_activation_and_reduce_fuse_around_pytorchs_own_products(device):
    def experts(x, gate_up, weights):
        gate, up = torch.einsum("th,knh->tkn", x, gate_up).contiguous().chunk(2, dim=-1)
        gate = gate.clamp(max=7.0)
        hidden = (up.clamp(-7.0, 7.0) + 1) * (gate * torch.sigmoid(1.702 * gate))
        return (weights[..., None] * hidden).sum(1)

    tensors = (t.to(device) for t in (randn(5, H), randn(K, 2 * H, H, seed=1), randn(5, K, seed=2)))
    check(
        experts, *tensors, fused={"activation": 1, "reduce": 1}, dynamic=True, rtol=1e-5, atol=1e-4
    )


def test_a_weighted_sum_over_a_dynamic_length_compiles_once():
    def pool(states, weights):
        return (states * weights.unsqueeze(-1)).sum(1)

    with counting() as counts:
        compiled = torch.compile(pool, backend="moefuse", fullgraph=True, dynamic=True)
        for length in (5, 40):
            arguments = randn(2, length, H), randn(2, length, seed=1)
            torch.testing.assert_close(compiled(*arguments), pool(*arguments))
    assert counts == {("reduce", "fused"): 1}


def test_given_ids_may_count_from_the_end_as_pytorchs_do():
    def experts(x, ids, weights, gate_up, down):
        ids, rows = ids.flatten(), x.repeat_interleave(K, dim=0)
        gate, up = torch.bmm(gate_up[ids], rows[..., None]).squeeze(-1).chunk(2, dim=-1)
        outputs = torch.bmm(down[ids], (F.silu(gate) * up)[..., None]).view(-1, K, H)
        return (outputs * weights[..., None]).sum(1)

    ids = torch.tensor([[0, -1, 5], [2, 2, -E]])
    matrices = randn(E, 2 * H, H, seed=2) / 6, randn(E, H, H, seed=3) / 6
    check(experts, randn(2, H), ids, randn(2, K, seed=1), *matrices, fused={"experts": 1})


def test_gate_and_up_may_be_separate_tensors():
    def experts(x, ids, weights, gate, up, down):
        ids, rows = ids.flatten(), x.repeat_interleave(K, dim=0)[..., None]
        gate, up = (torch.bmm(matrices[ids], rows).squeeze(-1) for matrices in (gate, up))
        outputs = torch.bmm(down[ids], (F.silu(gate) * up)[..., None]).view(-1, K, H)
        return (outputs * weights[..., None]).sum(1)

    ids = torch.tensor([[0, 1, 5], [2, 2, 7]])
    matrices = (randn(E, H, H, seed=seed) / 6 for seed in (2, 3, 4))
    check(experts, randn(2, H), ids, randn(2, K, seed=1), *matrices, fused={"experts": 1})


def sorted_experts(x, ids, weights, gate_up, down, twist):
    experts, order = ids.flatten().sort(descending=twist == "falling")
    ends = torch.histc(experts.float(), E, 0, E - 1).cumsum(0, dtype=torch.int32)
    rows = x[order // K].flip(0) if twist == "rows change places" else x[order // K]
    gate, up = torch._grouped_mm(rows, gate_up.transpose(1, 2), ends).chunk(2, dim=-1)
    outputs = torch._grouped_mm(F.silu(gate) * up, down.transpose(1, 2), ends)
    shares = weights.flatten() if twist == "weights stay unsorted" else weights.flatten()[order]
    inverse = order if twist == "sorted twice" else order.argsort()
    return (outputs * shares[:, None])[inverse].view(-1, K, H).sum(1)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs a grouped product on the CPU")
@pytest.mark.parametrize(
    "twist", [None, "falling", "rows change places", "weights stay unsorted", "sorted twice"]
)
def test_sorted_slots_fuse_only_where_the_sort_changes_nothing(twist):
    ids = randn(5, E).topk(K).indices
    shapes = (5, H), (5, K), (E, 2 * H, H), (E, H, H)
    x, *rest = (randn(*shape, seed=len(shape)).bfloat16() / 4 for shape in shapes)
    fused = {"experts": 1} if twist is None else {"activation": 1}
    check(sorted_experts, x, ids, *rest, twist, fused=fused, rtol=0.02, atol=2e-3)


def test_gradients_stay_right():
    def gradient(function):
        logits = randn(4, E).requires_grad_()
        (function(logits, randn(E, seed=1))[1] * randn(4, K, seed=2)).sum().backward()
        return logits.grad

    with counting():
        torch.testing.assert_close(
            gradient(torch.compile(methods, backend="moefuse")), gradient(methods)
        )


def test_counts_and_reasons_are_reported(caplog):
    before = moefuse.fusion_counts().get("routing", 0)
    check(methods, randn(4, E), randn(E), fused={"routing": 1})
    assert moefuse.fusion_counts()["routing"] == before + 1
    with caplog.at_level(logging.INFO, "moefuse"):
        check(scores_are_returned, randn(4, E), fused={})
    assert "(_softmax): an inner value is an output of the graph" in caplog.text
