"""Hooks on a router see the routing that runs, and can change it."""

import copy

import pytest
import torch

import moefuse
from float64 import worst_error
from small_models import MODELS, block_output, build, last_block, probe_inputs
from twins import TOKENS, logits_of, operator_calls, patched, use_patch

pytestmark = pytest.mark.filterwarnings("error:moefuse")

# One for each way in which a block calls its router, or uses the result.
KINDS = [
    "qwen2_moe",
    "granitemoe",
    "deepseek_v3",
    "deepseek_v4:table",
    "gpt_oss",
    "lfm2_moe",
    "longcat_flash",
    "nemotron_h:latent",
    "step3p7",
]


def router_of(block):
    return block.gate if hasattr(block, "gate") else block.router


def ids_in(result):
    return next(part for part in result if not part.is_floating_point())


def first_experts(module, arguments, result):
    ids = ids_in(result)
    return tuple(torch.arange(ids.shape[1]).expand_as(ids) if p is ids else p for p in result)


def first_experts_in_place(module, arguments, result):
    ids_in(result)[::2] = torch.arange(ids_in(result).shape[1])


def halve_some_weights(module, arguments, result):
    logits, weights, ids = result
    return logits, torch.where(ids % 2 == 0, weights / 2, weights), ids


def keep_the_best(module, arguments, result):
    return result[0], result[1][:, :1], result[2][:, :1]


def assert_same_under(hook, name):
    """Transformers' routers list their choice in any order, which such hooks would notice."""

    def best_first(module, arguments, result):
        ids = ids_in(result)
        order = ids.argsort()
        return tuple(p.gather(1, order) if p.shape == ids.shape else p for p in result)

    blocks = [last_block(model)[0] for model in patched(name)]
    before = block_output(blocks[1], *probe_inputs()).double()
    for block in blocks:
        router_of(block).register_forward_hook(best_first)
        router_of(block).register_forward_hook(hook)
    ours, theirs = (block_output(block, *probe_inputs()) for block in blocks)
    assert worst_error(theirs, before) > 0.1
    assert worst_error(ours, theirs.double()) < 1e-4


@pytest.mark.parametrize("name", KINDS)
def test_the_experts_that_a_hook_returns_run(name):
    assert_same_under(first_experts, name)


@pytest.mark.parametrize("hook", [first_experts_in_place, halve_some_weights, keep_the_best])
@pytest.mark.parametrize("name", ["qwen2_moe", "mixtral"])
def test_other_changes_by_a_hook(name, hook):
    assert_same_under(hook, name)


def test_a_hook_can_give_llama4_more_experts():
    blocks = [last_block(model)[0] for model in patched("llama4_text")]
    for block in blocks:
        block.router.register_forward_hook(lambda _, __, result: (result[1].sigmoid(), result[1]))
    ours, theirs = (block_output(block, *probe_inputs()) for block in blocks)
    assert worst_error(ours, theirs.double()) < 1e-4


@pytest.mark.parametrize("name", KINDS)
def test_a_hook_that_only_reads_sees_what_runs_and_changes_no_bit(device, name):
    model = build(name, torch.bfloat16).to(device)
    use_patch(model)
    block = last_block(model)[0]
    x, token_ids = (tensor.to(device) for tensor in probe_inputs(torch.bfloat16))
    with moefuse.record_routing(block) as routes:
        expected = block_output(block, x, token_ids)
    seen = []
    router_of(block).register_forward_hook(lambda _, __, result: seen.append(ids_in(result)))
    assert torch.equal(block_output(block, x, token_ids), expected)
    with torch.enable_grad():
        assert torch.equal(block_output.__wrapped__(block, x, token_ids), expected)
    assert [ids.tolist() for ids in seen] == [routes[""].tolist()] * 2


def test_a_hook_sees_our_choice_where_pytorchs_differs():
    model, twin = patched("qwen3_moe", torch.bfloat16, num_experts=256, num_experts_per_tok=10)
    x, seen = probe_inputs(torch.bfloat16)[0], []
    exact = copy.deepcopy(last_block(twin)[0].gate).double()(x.double())[2]
    for block in (last_block(model)[0], last_block(twin)[0]):
        block.gate.register_forward_hook(lambda _, __, result: seen.append(result[2]))
        block(x)
    assert [torch.equal(ids.sort()[0], exact.sort()[0]) for ids in seen] == [True, False]


@pytest.mark.parametrize("name", [name for name in MODELS if ":" not in name])
def test_a_router_takes_and_returns_what_transformers_does(name):
    seen = []
    for model in patched(name, torch.bfloat16):
        block = last_block(model)[0]
        router_of(block).register_forward_hook(lambda _, given, got: seen.append((given[0], *got)))
        block_output(block, *probe_inputs(torch.bfloat16))
    for ours, theirs in zip(*seen, strict=True):
        # Weights stay in FP32.
        assert ours.shape == theirs.shape
        assert ours.dtype == theirs.dtype or ours.shape == ids_in(seen[0]).shape


@pytest.mark.parametrize("name", ["qwen2_moe", "mixtral"])
def test_gradients_reach_what_a_hook_sees_and_adds(name):
    gradients = []
    for model in patched(name):
        block, seen, gain = last_block(model)[0], [], torch.ones((), requires_grad=True)

        def scale(module, arguments, result, seen=seen, gain=gain):
            seen.append(result[0])
            return result[0], result[1] * gain, result[2]

        block.gate.register_forward_hook(scale)
        loss = block(probe_inputs()[0]).square().mean()
        gradients.append(torch.autograd.grad(loss, [gain, seen[0], *block.parameters()]))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@torch.no_grad()
def test_asking_for_router_logits_changes_no_bit_and_slows_no_later_call():
    model = patched("qwen2_moe", torch.bfloat16)[0]
    expected = logits_of(model)
    assert torch.equal(model(TOKENS, output_router_logits=True, use_cache=False).logits, expected)
    with operator_calls() as calls:
        logits_of(model)
    assert calls == ["moe"] * 2
