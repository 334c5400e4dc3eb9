"""`record_routing` and `replay_routing`."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moefuse
from float64 import worst_error
from small_models import MIXTRAL, MODELS, QWEN, blocks_of, build, last_block, probe_inputs
from twins import (
    FRONTS,
    ON_EXPERTS,
    TOKENS,
    assert_same_gradients,
    assert_same_logits,
    gradients_of,
    logits_of,
    patched,
    use_patch,
    with_lora,
)

pytestmark = pytest.mark.filterwarnings("error:moefuse", "error:the replay")

OTHER_TOKENS = TOKENS.flip(1)


def routes_for(model, tokens=TOKENS):
    with moefuse.record_routing(model) as routes:
        logits_of(model, tokens)
    return routes


def force(twin, routes):
    """Has an unpatched Qwen2-MoE use `routes`, weighed as its router weighs any choice."""

    def choose(ids, module, arguments, result):
        return result[0], result[0].softmax(1).gather(1, ids), ids

    for name, block in blocks_of(twin).items():
        block.gate.register_forward_hook(partial(choose, routes[name].long()))


def has_tape(model):
    return any(key.startswith("moefuse_") for module in model.modules() for key in vars(module))


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_every_family(name):
    model = build(name)
    use_patch(model)
    expected, own, other = logits_of(model), routes_for(model), routes_for(model, OTHER_TOKENS)
    assert own.keys() == blocks_of(model).keys()
    with moefuse.replay_routing(model, own):
        assert torch.equal(logits_of(model), expected)
    with moefuse.replay_routing(model, other), moefuse.record_routing(model) as ran:
        assert not torch.equal(logits_of(model), expected)
    torch.testing.assert_close(ran, other)
    assert not has_tape(model)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("front", FRONTS)
def test_replayed_ids_are_weighed_by_the_router_which_gets_gradients(front, adapted):
    model, twin = build("qwen2_moe"), build("qwen2_moe")
    FRONTS[front](model)
    if adapted:
        model, twin = (with_lora(m, **ON_EXPERTS).requires_grad_() for m in (model, twin))
    routes = routes_for(model, OTHER_TOKENS)
    force(twin, routes)
    with moefuse.replay_routing(model, routes), moefuse.record_routing(model) as ran:
        ours = gradients_of(model)
    torch.testing.assert_close(ran, routes)
    assert_same_gradients(ours, gradients_of(twin))


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3", "gpt_oss"])
def test_a_router_in_pytorch_weighs_a_replay_as_ours_does(name):
    model, other = patched(name)
    FRONTS["experts_implementation"](other)
    routes = routes_for(model, OTHER_TOKENS)
    with moefuse.replay_routing(model, routes), moefuse.replay_routing(other, routes):
        assert_same_logits(model, other)


def test_what_is_recorded_is_what_transformers_chooses():
    model, twin = patched("mixtral")
    chosen = []
    last_block(twin)[0].gate.register_forward_hook(lambda _, __, result: chosen.append(result[2]))
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    twin.generate(TOKENS, **options)
    with moefuse.record_routing(model) as routes, torch.inference_mode():
        tokens = model.generate(TOKENS, **options)
    assert torch.equal(routes["model.layers.1.mlp"], torch.cat(chosen).int())

    # One call consumes what five recorded.
    with moefuse.replay_routing(model, routes), moefuse.record_routing(model) as ran:
        gradients_of(model, tokens[:, :-1].clone())
    torch.testing.assert_close(ran, routes)


@pytest.mark.parametrize("child", ["gate", "experts"])
def test_a_hooks_change_is_recorded(child):
    model = patched("qwen2_moe")[0]
    block = last_block(model)[0]
    getattr(block, child).register_forward_pre_hook(lambda *_: None)
    with moefuse.record_routing(model) as routes:
        block.gate.register_forward_hook(lambda _, __, result: (*result[:2], result[2] * 0))
        logits_of(model)
    assert not routes["model.layers.1.mlp"].any()


def test_they_nest():
    model = patched("mixtral")[0]
    own, other = routes_for(model), routes_for(model, OTHER_TOKENS)
    with moefuse.record_routing(model) as outer, moefuse.replay_routing(model, other):
        with moefuse.replay_routing(model, own), moefuse.record_routing(model) as inner:
            logits_of(model)
        logits_of(model)
    torch.testing.assert_close(inner, own)
    torch.testing.assert_close(outer, {name: torch.cat([own[name], other[name]]) for name in own})


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["whole", "by parts", "router logits", "experts_implementation"])
def test_under_gradient_checkpointing(device, way, reentrant, backward_inside):
    def run(checkpointed):
        model = build("qwen2_moe", torch.float32 if device == "cpu" else torch.bfloat16).to(device)
        FRONTS.get(way, use_patch)(model.train())
        if way == "by parts":
            last_block(model)[0].experts.register_forward_hook(lambda *_: None)
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        tokens = TOKENS.to(device)
        options = {"output_router_logits": way == "router logits", "use_cache": False}
        own, other = routes_for(model, tokens), routes_for(model, tokens.flip(1))
        routes = {name: torch.cat([other[name], (own[name] + 1) % 12]) for name in own}

        def loss():
            return model(tokens, **options).logits.square().mean()

        # Four calls with one input, so that only the graph tells their recomputations apart.
        before = loss()
        with moefuse.record_routing(model) as ran, moefuse.replay_routing(model, routes):
            total = before + 2 * loss() + 3 * loss()
            if backward_inside:
                total.backward()
        after = 4 * loss()
        (after if backward_inside else after + total).backward()
        torch.testing.assert_close(ran, routes)
        return {name: tensor.grad.float() for name, tensor in model.named_parameters()}

    assert_same_gradients(run(True), run(False), 1e-5 if device == "cpu" else 2e-2)


@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_checkpoints_of_the_users_own(outer, inner):
    block = last_block(patched("qwen2_moe")[0])[0]
    routes = {"": torch.rand(96, 12).topk(3).indices}

    def gradient(wrap_outer, wrap_inner):
        x = probe_inputs()[0].requires_grad_()
        with moefuse.replay_routing(block, routes):
            y = wrap_outer(lambda x: wrap_inner(block)(wrap_inner(block)(x).tanh()))(x)
        for _ in range(2):
            y.square().sum().backward(retain_graph=True)
        return x.grad

    def wrap(reentrant):
        return lambda f: f if reentrant is None else partial(checkpoint, f, use_reentrant=reentrant)

    expected = gradient(wrap(None), wrap(None))
    assert worst_error(gradient(wrap(outer), wrap(inner)), expected.double()) < 1e-5
    gc.collect()
    block(probe_inputs()[0])
    assert not has_tape(block)


def test_each_thread_has_its_own():
    model = patched("mixtral")[0]
    own, other = routes_for(model), routes_for(model, OTHER_TOKENS)

    def work(routes):
        replay = moefuse.replay_routing(model, routes) if routes else nullcontext()
        with replay, moefuse.record_routing(model) as ran:
            logits_of(model)
        return ran

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, [other, None] * 8))
    torch.testing.assert_close(results, [other, own] * 8)


def test_a_copy_takes_no_part():
    model = patched("mixtral")[0]
    expected, other = logits_of(model), routes_for(model, OTHER_TOKENS)
    with moefuse.replay_routing(model, other), moefuse.record_routing(model) as ran:
        for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(logits_of(duplicate), expected)
        logits_of(model)
    torch.testing.assert_close(ran, other)


def test_a_compiled_block():
    torch.compiler.reset()
    block, x = last_block(patched("mixtral")[0])[0], probe_inputs()[0]
    compiled, routes = (
        torch.compile(block, backend="eager"),
        {"": torch.rand(48, 6).topk(2)[1].int()},
    )
    plain = compiled(x)
    with moefuse.replay_routing(block, routes), moefuse.record_routing(block) as ran:
        assert not torch.equal(compiled(x), plain)
    torch.testing.assert_close(ran, routes)
    assert torch.equal(compiled(x), plain)


def test_families_outside_the_table():
    model = patched("flex_olmo", **QWEN)[0]
    other = routes_for(model, OTHER_TOKENS)
    with moefuse.replay_routing(model, other):
        torch.testing.assert_close(routes_for(model), other)

    model = patched("phimoe", **MIXTRAL)[0]
    routes = routes_for(model)
    with pytest.raises(ValueError, match="with one topk"), moefuse.replay_routing(model, routes):
        logits_of(model)


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ({}, "got an empty one"),
        ([], "got list"),
        ({"mlp": [[0, 1]]}, "like 'model.layers.0.mlp', got 'mlp'"),
        ({"model.layers.0.mlp": torch.zeros(8, 2)}, "expected integers"),
        ({"model.layers.0.mlp": [0, 1] * 8}, r"expected integers of shape \[tokens, k\]"),
        ({"model.layers.0.mlp": [[0, 1, 2]] * 8}, "expected 2 ids for each token, got 3"),
        ({"model.layers.0.mlp": [[0, 1]] * 7}, "expected 8 tokens, got 7"),
        ({"model.layers.0.mlp": [[0, 6]] * 8}, "expected ids from -1 to 5, got 6"),
    ],
)
def test_wrong_routes_are_refused(routes, message):
    model = patched("mixtral")[0]
    with pytest.raises(ValueError, match=message), moefuse.replay_routing(model, routes):
        logits_of(model)
    assert not has_tape(model)


def test_routes_that_are_left_over_get_a_warning():
    model = patched("mixtral")[0]
    routes = routes_for(model)
    with pytest.warns(UserWarning, match="only 5 of the 8"), moefuse.replay_routing(model, routes):
        logits_of(model, TOKENS[:, :5])


def test_a_model_that_moefuse_does_not_run_is_refused():
    model, twin = patched("mixtral")
    for context in (moefuse.record_routing(twin), moefuse.replay_routing(twin, routes_for(model))):
        with pytest.raises(ValueError, match="expected blocks that moefuse runs"), context:
            pass
