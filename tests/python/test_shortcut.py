"""Calls with nothing but PyTorch's tensors skip Python, and must not differ in any other way."""

import gc
import inspect
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from unittest.mock import Mock

import pytest
import torch

import moefuse
from moefuse import _shortcut
from small_layer import E, H, K, make_experts, make_layer, make_weights, randn, to_numpy, tokens


@pytest.fixture(params=["layer", "experts"])
def call(request, device):
    """An operation, and its inputs."""
    weights = make_weights(lambda weight: weight.to(device))
    layer, x = make_layer(weights), tokens(3).to(device)
    if request.param == "layer":
        return layer, (x,)
    return make_experts(weights), (x, *layer.route(x))


def traced(operation, *arguments, **named):
    """The result, and the names of the Python functions that ran."""
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        return operation(*arguments, **named), entered
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("out_is", ["absent", "none", "apart", "x"])
def test_plain_calls_run_no_python(call, out_is, by_name):
    operation, inputs = call
    expected = operation._call_in_python(*inputs)
    out = {"apart": torch.empty_like(expected), "x": inputs[0]}.get(out_is)
    named = {} if out_is == "absent" else {"out": out}
    if by_name:
        result, entered = traced(operation, *inputs, **named)
    else:
        result, entered = traced(operation, *inputs, *named.values())
    assert entered == []
    assert torch.equal(result, expected)
    assert out is None or result is out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("leading", [(0,), (6,), (2, 0), (2, 3), (1, 3, 2)])
@pytest.mark.parametrize("inference", [False, True])
def test_the_result_is_an_ordinary_tensor(device, inference, leading, dtype):
    layer = make_layer(make_weights(lambda weight: weight.to(device)))
    x = randn(*leading, 2 * H).to(device, dtype)[..., :H]
    with torch.inference_mode(inference):
        result, expected = layer(x), layer._call_in_python(x)
        assert torch.equal(result, expected)
        assert (result.dtype, result.device) == (dtype, x.device)
        assert result.is_contiguous()
        assert result.is_inference() == inference
        assert result.resize_(8 * H).shape == (8 * H,)
    if not inference:
        assert result.requires_grad_().sum().requires_grad


def test_each_result_is_like_its_own_input(device):
    layer = make_layer(make_weights(lambda weight: weight.to(device)))
    shapes = [(6, H), (1, 6, H), (2, 3, H), (3, 2, H), (3, H)]
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    inputs = [randn(*shape).to(device, dtype) for shape in shapes for dtype in dtypes]
    cases = [(x, layer._call_in_python(x)) for x in inputs]

    def check(pair):
        for x, expected in pair:
            torch.testing.assert_close(layer(x), expected, rtol=0, atol=0)

    pairs = list(product(cases, repeat=2))
    for pair in pairs:
        check(pair)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, pairs))


@pytest.fixture
def prepare_with():
    """Has the shortcut use other parts of PyTorch. None takes one away."""
    usual = _shortcut._parts_of(torch)

    def prepare(**changes):
        parts = {name: part for name, part in (usual | changes).items() if part is not None}
        assert _shortcut._library.moefuse_prepare_shortcut(parts)

    yield prepare
    prepare()


def test_the_public_allocator_stands_in(call, device, prepare_with):
    operation, inputs = call
    expected = operation._call_in_python(*inputs)
    cases = [({}, 0), ({f"empty_strided_{device}": None}, 1)]
    if device == "cuda":
        cases += [({"current_device": None}, 1), ({"current_device": lambda: 1}, 1)]
    for changes, uses in cases:
        empty_like = Mock(wraps=torch.empty_like)
        prepare_with(empty_like=empty_like, **changes)
        assert torch.equal(operation(*inputs), expected)
        assert empty_like.call_count == uses


def test_other_calls_reach_python():
    layer, x = make_layer(make_weights()), tokens(3)
    counts = torch.zeros(E, dtype=torch.int64)
    for arguments, named in [
        ((), {"x": x}),
        ((torch.nn.Parameter(x, requires_grad=False),), {}),
        ((to_numpy(x),), {"out": torch.empty_like(x)}),
        ((x,), {"counts": counts}),
        ((x,), {"out": torch.empty_like(x), "counts": counts}),
    ]:
        result, entered = traced(layer, *arguments, **named)
        assert entered[0] == "__call__"
        assert torch.equal(result, layer(x))
    assert counts.sum() == 2 * len(x) * K


def test_wrong_arguments_are_refused_as_by_any_method(call):
    operation, inputs = call
    x = inputs[0]
    for arguments, named, message in [
        (inputs[:-1], {}, "missing 1 required"),
        ((*inputs, x, x), {}, "positional arguments but"),
        ((*inputs, x), {"out": x}, "multiple values"),
        ((*inputs, None), {"out": x}, "multiple values"),
        (inputs, {"output": x}, "unexpected keyword"),
    ]:
        with pytest.raises(TypeError, match=message):
            operation(*arguments, **named)


def test_no_reference_is_kept_or_lost(call):
    operation, (x, *others) = call
    out, narrow, sparse = torch.empty_like(x), x[:, :5], x.to_sparse()
    # Not `sparse`, because PyTorch 2.10 leaks a tensor that it fails to export.
    watched = [operation, x, *others, out, narrow, x.dtype]

    def call_in_every_way():
        result = weakref.ref(operation(x, *others))
        assert result() is None
        operation(x, *others, out)
        with pytest.raises(ValueError, match=r"^x: expected shape"):
            operation(narrow, *others)
        with pytest.raises(ValueError, match=r"^x: expected shape"):
            operation(narrow, *others, out)
        with pytest.raises(ValueError, match=r"^out: expected a tensor that DLPack can export"):
            operation(x, *others, sparse)

    def references():
        gc.collect()
        return [sys.getrefcount(each) for each in watched]

    # The last result's shape and dtype are remembered.
    operation(x, *others)
    before = references()
    call_in_every_way()
    assert references() == before


def test_other_threads_run_during_a_call():
    layer, x = make_layer(make_weights()), tokens(64)
    out, released, finished = torch.empty_like(x), threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: released.wait() and finished.set())
    interval = sys.getswitchinterval()
    # The interpreter now switches only where the GIL is given up.
    sys.setswitchinterval(1000)
    try:
        other.start()
        released.set()
        assert any(layer(x, out) is out and finished.is_set() for _ in range(10_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_it_is_still_a_method():
    class Doubled(moefuse.Experts):
        def __call__(self, *arguments):
            return 2 * super().__call__(*arguments)

    weights, x = make_weights(), tokens(3)
    layer, experts = make_layer(weights), make_experts(weights)
    choice = layer.route(x)
    expected = 2 * moefuse.Experts.__call__(experts, x, *choice)
    experts.__class__ = Doubled
    assert torch.equal(experts(x, *choice), expected)
    assert list(inspect.signature(layer).parameters)[:3] == ["x", "out", "router_input"]
    assert "[T, H]" in layer.__call__.__doc__


def test_compiled_code_can_make_the_call():
    layer, x = make_layer(make_weights()), tokens(3)
    compiled = torch.compile(lambda x: layer(2 * x) + 1, backend="eager")
    assert torch.equal(compiled(x), layer(2 * x) + 1)
