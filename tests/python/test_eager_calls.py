"""PyTorch cannot see a call of Layer or Experts. Nothing may go wrong for that in silence."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import moefuse
from moefuse._layer import unowned
from small_layer import ROUTING, E, K, make_experts, make_layer, make_weights, same, tokens

COPIES = [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]


@pytest.fixture
def weights(device):
    return make_weights(lambda weight: weight.to(device))


@pytest.fixture(params=["layer", "route", "experts"])
def call(request, weights, device):
    """A function of x alone, through each kind of call."""
    layer, experts = make_layer(weights), make_experts(weights)
    choice = layer.route(tokens(5).to(device))
    calls = {"route": lambda x: layer.route(x)[1], "experts": lambda x: experts(x, *choice)}
    return calls.get(request.param, lambda x: layer(x))


def move_storage(tensor):
    """As FSDP does around a forward pass. The result takes the old place, with other bytes."""
    saved, storage = tensor.clone(), tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    squatter = torch.full((size,), 0x7E, dtype=torch.uint8, device=tensor.device)
    storage.resize_(size)
    tensor.copy_(saved)
    return squatter


def test_a_call_follows_each_storage_that_moves(call, weights, device):
    x = tokens(5).to(device)
    expected, squatters = call(x), []
    for weight in weights.values():
        squatters.append(move_storage(weight))
        assert same(call(x), expected)


def test_a_call_follows_weights_into_shared_memory():
    weights, x = make_weights(), tokens(5)
    experts = make_experts(weights)
    layer = moefuse.Layer(weights["router_weight"], ROUTING, experts)
    expected = layer(x)
    for weight in weights.values():
        weight.share_memory_()
    assert same(moefuse.Layer(weights["router_weight"], ROUTING, experts)(x), expected)
    weights["down_scale"] *= 2
    assert same(layer(x), 2 * expected)


def test_a_freed_storage_is_refused_until_it_is_back(call, weights, device):
    x, down = tokens(5).to(device), weights["down"]
    expected, saved = call(x), down.clone()
    down.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^down: expected a storage of \d+ bytes"):
        call(x)
    with pytest.raises(ValueError, match=r"^down: expected a storage of \d+ bytes"):
        make_experts(weights)
    down.untyped_storage().resize_(saved.nbytes)
    down.copy_(saved)
    assert same(call(x), expected)


def test_a_lost_gradient_is_reported_where_it_is_lost(call, device):
    x = tokens(5).to(device).requires_grad_()
    with pytest.warns(UserWarning, match=r"moefuse\.nn\.MoE") as caught:
        assert not call(x).requires_grad
    assert caught[0].filename == __file__
    with forward_ad.dual_level(), pytest.warns(UserWarning, match=r"moefuse\.nn\.MoE"):
        call(forward_ad.make_dual(x.detach(), torch.ones_like(x)))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")
        call(x)


def test_gradients_of_logits_and_routing_weights_are_reported_too():
    experts, x = make_experts(make_weights()), tokens(5)
    logits = torch.ones(5, E, requires_grad=True)
    with pytest.warns(UserWarning, match=r"moefuse\.nn\.MoE"):
        ids, shares = moefuse.route(logits, ROUTING)
    with pytest.warns(UserWarning, match=r"moefuse\.nn\.MoE"):
        experts(x, ids, shares.requires_grad_())
    with pytest.warns(UserWarning, match=r"moefuse\.nn\.MoE"):
        moefuse.Layer(None, ROUTING, experts)(x, logits=logits)


@pytest.mark.parametrize("written", ["out", "out beside counts", "counts", "record"])
def test_what_a_call_writes_is_a_write_for_autograd(weights, device, written):
    layer, x = make_layer(weights), tokens(5).to(device)
    out, counts = torch.zeros_like(x), torch.zeros(E, dtype=torch.int64, device=device)
    record = [torch.zeros(5, K, dtype=dtype, device=device) for dtype in (torch.int32, torch.float)]
    saved, named = {
        "out": (out, {"out": out}),
        "out beside counts": (out, {"out": out, "counts": counts}),
        "counts": (counts, {"counts": counts}),
        "record": (record[1], {"record": record}),
    }[written]
    loss = (torch.ones((), device=device, requires_grad=True) * saved).sum()
    layer(x, **named)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["jit", "make_fx", "pre_dispatch", "export"])
def test_a_tracer_gets_an_error(call, device, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")

    class Module(torch.nn.Module):
        def forward(self, x):
            return call(x)

    x = tokens(5).to(device)
    trace = {
        "jit": lambda: torch.jit.trace(call, x),
        "make_fx": lambda: make_fx(call)(x),
        "pre_dispatch": lambda: make_fx(call, pre_dispatch=True)(x),
        "export": lambda: torch.export.export(Module(), (x,), strict=False),
    }[tracer]
    with pytest.raises(RuntimeError, match=r"a tracer cannot record.*moefuse\.nn\.MoE"):
        trace()


def test_modes_that_trace_nothing_let_it_run(call, device):
    x = tokens(5).to(device)
    expected = call(x)
    for mode in (FlopCounterMode(display=False), torch.device("meta")):
        with mode:
            result = call(x)
        assert same(result, expected)


@pytest.mark.parametrize("make_copy", COPIES)
def test_copies(place, make_copy):
    weights, x = make_weights(place), place(tokens(5))
    layer, experts = make_layer(weights), make_experts(weights, output_scale=0.5)
    layer.note = "the user's"
    choice = layer.route(x)
    expected = layer(x), experts(x, *choice)
    layer_copy, experts_copy = (
        make_copy((layer, experts))
        if make_copy is not copy.copy
        else map(make_copy, (layer, experts))
    )
    assert layer_copy.note == layer.note
    weights["down_scale"] *= 2
    if make_copy is copy.copy:
        expected = layer(x), experts(x, *choice)
    assert same(layer_copy(x), expected[0])
    assert same(experts_copy(x, *choice), expected[1])


def test_a_copy_of_a_model_borrows_the_copied_parameters():
    model = torch.nn.ParameterDict(make_weights())
    model.layer, x = make_layer(model), tokens(5)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        twin["down_scale"] *= 2
    assert same(twin.layer(x), 2 * model.layer(x))


def test_an_unowned_layer_keeps_no_weight():
    weights, x = make_weights(), tokens(5)
    with unowned():
        layer = make_layer(weights)
    assert same(layer(x), make_layer(weights)(x))
    storages = [weakref.ref(weight.untyped_storage()) for weight in weights.values()]
    del weights
    gc.collect()
    assert [storage() for storage in storages] == [None] * len(storages)
