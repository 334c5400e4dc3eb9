"""The operator's gradients against float64 autograd."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from moefuse import Routing
from moefuse._torch import moe, route
from operator_cases import CASES, Case, E, H, K, T, error, in_float64, is_trainable, make
from small_layer import needs_gpu, randn

DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}


def leaves(case, device, dtype=None, tokens=T):
    x, tensors, decoded = make(case, dtype or DTYPES[device], tokens)
    tensors = {n: t.to(device).requires_grad_(is_trainable(n, tensors)) for n, t in tensors.items()}
    return x.to(device).requires_grad_(), tensors, decoded


def loss_of(y, weights):
    terms = (y, randn(*y.shape, seed=50)), (weights, randn(*weights.shape, seed=51))
    return sum((value * factor.bfloat16().to(value.device)).sum() for value, factor in terms)


def gradients(loss, x, tensors):
    trained = {name: t for name, t in {"x": x, **tensors}.items() if t.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, [*trained.values()]), strict=True))


def gradients_of(function, case, x, tensors):
    result = function(case.spec, x, tensors)
    return gradients(loss_of(result.y, result.weights), x, tensors)


def errors(case, x, tensors, decoded, function=moe):
    """Of the output, and of each gradient."""

    def widened(tensor):
        copy = tensor.detach().cpu()
        return copy.double().requires_grad_() if tensor.requires_grad else copy

    result = function(case.spec, x, tensors)
    exact_x = widened(x)
    exact = {name: widened(tensor) for name, tensor in tensors.items()} | decoded
    y, weights = in_float64(case, exact_x, exact, result.ids.cpu())
    expected = gradients(loss_of(y, weights), exact_x, exact)
    actual = gradients(loss_of(result.y, result.weights), x, tensors)
    for name, gradient in actual.items():
        assert gradient.dtype == {"x": x, **tensors}[name].dtype
    return error(result.y, y), {name: error(actual[name], expected[name]) for name in expected}


def poison(device):
    """Fills the memory that PyTorch will hand out next, in both of its pools, with NaN."""
    blocks = [torch.full((size,), torch.nan, device=device) for size in [1 << 22] + [1 << 17] * 32]
    del blocks


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_those_of_float64(name, device):
    case = CASES[name]
    arguments = leaves(case, device)
    if device == "cuda":
        poison(device)
    forward, backward = errors(case, *arguments)
    # In BF16, a value that rounds across a clamp gains or loses its whole slope.
    on_gpu = 1e-1 if case.experts.options.activation.clamp else 2e-2
    assert forward < (1e-5 if device == "cpu" else 8e-2 if case.experts.block else 1e-2)
    assert max(backward.values()) < (1e-5 if device == "cpu" else on_gpu), backward


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_tensors_get_gradients_of_their_dtype(dtype, device):
    case = CASES["skipped rows"]
    assert max(errors(case, *leaves(case, device, dtype))[1].values()) < 2e-2


def test_experts_without_a_token_get_zeros(device):
    case = CASES["apart, with biases"]
    x, tensors, _ = leaves(case, device, tokens=1)
    poison(device)
    result = moe(case.spec, x, tensors)
    result.y.sum().backward()
    is_used = torch.isin(torch.arange(E, device=device), result.ids)
    for name in tensors.keys() - {"router_weight"}:
        assert torch.equal(tensors[name].grad.flatten(1).any(1), is_used)


@pytest.mark.parametrize("name", ["skipped rows", "given ids", "mxfp4"])
def test_no_tokens_give_gradients_of_zero(name, device):
    x, tensors, _ = leaves(CASES[name], device, tokens=0)
    assert not any(g.any() for g in gradients_of(moe, CASES[name], x, tensors).values())


@pytest.mark.parametrize(
    "name", ["skipped rows", "skipped logits", "given ids, mapped and skipped"]
)
def test_what_a_skipped_row_holds_reaches_no_gradient(name, device):
    case = CASES[name]
    x, tensors, _ = leaves(case, device)
    clean = gradients_of(moe, case, x, tensors)
    for rows in (x, *(tensors[name] for name in ("logits", "weights") if name in tensors)):
        rows.data[tensors["skip"]] = torch.nan
    torch.testing.assert_close(gradients_of(moe, case, x, tensors), clean, rtol=0, atol=0)


def test_a_row_of_nan_reaches_only_its_own_token_and_experts(device):
    x, tensors, _ = leaves(CASES["plain"], device)
    x.data[3] = torch.nan
    result = moe(CASES["plain"].spec, x, tensors)
    result.y.sum().backward()
    assert x.grad.isnan().any(1).nonzero().tolist() == [[3]]
    spoilt = tensors["down"].grad.isnan().flatten(1).any(1).nonzero().flatten()
    assert sorted(result.ids[3].tolist()) == spoilt.tolist()


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_scores_that_underflow_give_finite_gradients(score):
    case = Case(Routing(E, K, score, normalize=True), extras="logits replay")
    x, tensors, _ = leaves(case, "cpu")
    tensors["logits"].data[:, 1:] = -torch.linspace(60, 300, T)[:, None]
    assert all(g.isfinite().all() for g in gradients_of(moe, case, x, tensors).values())


def test_each_gradient_is_the_same_when_it_alone_is_wanted(device):
    case = CASES["skipped rows"]
    x, tensors, _ = leaves(case, device)
    for name, expected in gradients_of(moe, case, x, tensors).items():
        alone = {n: t.detach().requires_grad_(n == name) for n, t in {"x": x, **tensors}.items()}
        assert torch.equal(gradients_of(moe, case, alone.pop("x"), alone)[name], expected)


def test_training_has_the_bits_of_inference(device):
    case = CASES["plain"]
    x, tensors, _ = leaves(case, device)
    with torch.inference_mode():
        served = moe(case.spec, x, tensors)
    torch.testing.assert_close(moe(case.spec, x, tensors), served, rtol=0, atol=0)


def test_route_then_given_ids_has_the_gradients_of_the_whole_layer():
    def in_two_steps(spec, x, tensors):
        ids, weights = route(spec, x, tensors)
        experts = {name: tensors[name] for name in ("gate_up", "down")}
        return moe(spec, x, experts | {"ids": ids, "weights": weights})

    case = CASES["softmax without a norm"]
    arguments = case, *leaves(case, "cpu")[:2]
    torch.testing.assert_close(
        gradients_of(in_two_steps, *arguments), gradients_of(moe, *arguments)
    )


def test_only_inputs_and_the_routing_are_kept_for_the_backward_pass():
    case = CASES["skipped rows"]
    x, tensors, _ = leaves(case, "cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        moe(case.spec, x, tensors)
    inputs = {tensor.data_ptr() for tensor in (x, *tensors.values())}
    assert [tensor.shape for tensor in saved if tensor.data_ptr() not in inputs] == [(T, K)] * 2


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(
            lambda *arguments: checkpoint(moe, *arguments, use_reentrant=False), id="checkpoint"
        ),
        pytest.param(
            torch.compile(moe, backend="aot_eager", fullgraph=True, dynamic=True), id="traced"
        ),
        pytest.param(torch.compile(moe, fullgraph=True), id="inductor", marks=pytest.mark.full),
    ],
)
def test_gradients_survive(wrap, device):
    case = CASES["fp8 128 x 128"]
    x, tensors, _ = leaves(case, device)
    actual, expected = (gradients_of(f, case, x, tensors) for f in (wrap, moe))
    assert max(error(actual[n], expected[n]) for n in expected) < (
        1e-5 if device == "cpu" else 2e-2
    )


def test_autocast_around_the_backward_pass_changes_nothing(device):
    case = CASES["plain"]
    arguments = moe, case, *leaves(case, device)[:2]
    with torch.autocast(device):
        inside = gradients_of(*arguments)
    torch.testing.assert_close(inside, gradients_of(*arguments), rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize(
    "function", [moe, torch.compile(moe, backend="aot_eager")], ids=["eager", "traced"]
)
def test_float32_weights_train_on_a_gpu_under_autocast(function):
    case = CASES["a shared expert apart"]
    with torch.autocast("cuda"):
        forward, backward = errors(case, *leaves(case, "cuda", torch.float32), function)
    assert max(forward, *backward.values()) < 2e-2


@needs_gpu
@pytest.mark.parametrize("name", ["plain", "skipped rows", "gpt-oss", "mxfp4"])
def test_a_backward_pass_repeats_its_bits_and_never_waits_for_the_gpu(name):
    x, tensors, _ = leaves(CASES[name], "cuda", tokens=3000)
    dy = randn(3000, H).to(x)
    trained = [tensor for tensor in (x, *tensors.values()) if tensor.requires_grad]
    first = torch.autograd.grad(moe(CASES[name].spec, x, tensors).y, trained, dy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = torch.autograd.grad(moe(CASES[name].spec, x, tensors).y, trained, dy)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    x, tensors, _ = leaves(CASES["plain"], "cpu")
    y = moe(CASES["plain"].spec, x, tensors).y
    tensors["down"].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_quantised_experts_that_are_not_frozen_are_named():
    case = CASES["fp8 by matrices"]
    x, tensors, _ = leaves(case, "cpu")
    tensors["down_scale"].requires_grad_()
    with pytest.warns(UserWarning, match="no gradient, but down_scale requires one"):
        moe(case.spec, x, tensors).y.sum().backward()
    assert tensors["down_scale"].grad is None
    assert x.grad.any()


def test_derivatives_that_are_not_implemented_raise():
    x, tensors, _ = leaves(CASES["plain"], "cpu")

    def layer(rows):
        return moe(CASES["plain"].spec, rows, tensors).y

    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match="no forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    with (
        torch.no_grad(),
        forward_ad.dual_level(),
        pytest.raises(RuntimeError, match="no forward-mode"),
    ):
        layer(forward_ad.make_dual(x, x))
