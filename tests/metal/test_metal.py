"""The shipped shaders and their Python host, with CPU tensors standing in for `mps` ones."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F

import moefuse
from metal_emulator import Emulator, Kernel
from moefuse import _mps, selftest
from moefuse._native import native
from moefuse._spec import by_name

ROUTING = moefuse.Routing(40, 3, "sqrt_softplus", normalize=True, num_groups=4, top_groups=2)


@pytest.fixture(scope="module")
def shared_emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("metal"))


@pytest.fixture
def emulator(shared_emulator, monkeypatch):
    shared_emulator.fast_math = shared_emulator.reversed = False
    shared_emulator.dispatches.clear()
    monkeypatch.setattr(torch.mps, "compile_shader", shared_emulator.compile_shader)
    monkeypatch.setattr(_mps, "holds", lambda tensor: isinstance(tensor, torch.Tensor))
    yield shared_emulator
    _mps._kernel.cache_clear()


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rewrite_shaders(emulator, monkeypatch, pattern, replacement):
    def compile_shader(source):
        changed, count = re.subn(pattern, replacement, source)
        assert count > 0
        return emulator.compile_shader(changed)

    monkeypatch.setattr(torch.mps, "compile_shader", compile_shader)


@pytest.mark.parametrize("reverse", [False, True], ids=["rising", "falling"])
@pytest.mark.parametrize(
    "fast_math", [pytest.param(False, marks=pytest.mark.full), True], ids=["strict", "fast"]
)
def test_the_case_table(emulator, fast_math, reverse):
    emulator.fast_math, emulator.reversed = fast_math, reverse
    results = selftest._run("cpu")
    assert {name: fault for name, fault in results.items() if isinstance(fault, str)} == {}
    assert len(emulator.dispatches) >= len(results) > 50
    print(f"worst error: {max(results.values()):.2f} of its bound, {len(results)} cases")


@pytest.mark.parametrize("case", ["SoftplusKeepsItsTail", "sqrt_softplus_WholeRange"])
def test_the_table_catches_the_naive_softplus(emulator, monkeypatch, case):
    naive = "sqrt(metal::precise::log(1.0F + exp(x)))"
    rewrite_shaders(emulator, monkeypatch, r"sqrt\(softplus\(x\)\)", naive)
    with pytest.raises(AssertionError, match=r"element \d+: expected"):
        dict(selftest._cases())[case]("cpu")


def test_the_table_catches_a_missing_barrier(emulator, monkeypatch):
    rewrite_shaders(emulator, monkeypatch, r"metal::threadgroup_barrier\(.*\);", "")
    with pytest.raises(AssertionError, match="token"):
        dict(selftest._cases())["sigmoid_8of256Grouped"]("cpu")


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("inline float f(float x) { double y = x; return y; }", "Metal has no double"),
        ("inline float f(float x) { return x * 0.1; }", "increases floating-point precision"),
        ("inline float f(float x) { return metal::log1p(x); }", "no member named 'log1p'"),
        ("inline float f(float x) { return erfcf(x); }", "undeclared identifier 'erfcf'"),
        ("#include <cmath>", "'cmath' file not found"),
        ("inline float f(float* x) { return *x; }", "needs an address space"),
        ("inline float f(thread float* x, const float& y) { return y; }", "needs an address space"),
        ("inline float f(thread float* x) { return load(x); }", "no matching function"),
        ("constexpr int kOne = 1;", "needs the constant address space"),
    ],
)
def test_the_emulator_rejects_what_metal_would(emulator, addition, message):
    source = str(native.reduce_shader("float32", "float32", "float32"))
    with pytest.raises(SyntaxError, match=message):
        emulator.compile_shader(f"{source}\n{addition}\n")


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[1:, 7:47], id="column slice"),
        pytest.param(lambda x: x[:, :80:2], id="every other column"),
        pytest.param(lambda x: x[:, :40].unflatten(0, (2, 3)), id="leading axes"),
        pytest.param(lambda x: x[:1, :40].expand(4, -1), id="one row repeated"),
        pytest.param(lambda x: x[:0, :40], id="no tokens"),
    ],
)
def test_route_binds_any_layout(emulator, view):
    logits, bias = view(randn(6, 90)), randn(82)[2::2]
    ids, weights = moefuse.route(logits, ROUTING, bias)
    on_cpu = moefuse.route(logits.contiguous().numpy(), ROUTING, bias.contiguous().numpy())
    torch.testing.assert_close(ids, torch.from_numpy(on_cpu[0]))
    torch.testing.assert_close(weights, torch.from_numpy(on_cpu[1]), rtol=1e-6, atol=0)
    tokens = logits.numel() // 40
    assert emulator.dispatches == [("moefuse_route", [32, tokens], [32, 1])] * bool(tokens)


def test_the_pieces_follow_every_stride_and_write_nothing_else(emulator):
    gate, up, frame = randn(3, 310)[:, 10:], randn(3, 320).half()[:, 5:305], torch.zeros(5, 302)
    expected = frame.clone()
    _mps.activate(moefuse.Activation(), gate, up, frame[1:4, 1:301])
    expected[1:4, 1:301] = F.silu(gate) * up
    torch.testing.assert_close(frame, expected)

    values, weights = randn(3, 6, 80).bfloat16()[:, 1:, 10:], randn(3, 9)[:, 4:]
    _mps.reduce(values, weights, frame[1:4, 2:72])
    expected[1:4, 2:72] = (values * weights[..., None]).sum(1)
    torch.testing.assert_close(frame, expected)
    assert emulator.dispatches == [
        ("moefuse_activate", [300, 3], [256, 1]),
        ("moefuse_reduce", [70, 3], [70, 1]),
    ]


@pytest.mark.parametrize("fast_math", [False, True], ids=["strict", "fast"])
@pytest.mark.parametrize(
    ("activation", "rows"),
    [
        (moefuse.Activation(), [(-3, 1, -0.14227762), (-256, 1, 0), (300, 300, 9e4), (1, 0, 0)]),
        (moefuse.Activation(clamp=10.0), [(20, -20, -99.995460), (-12, 1, -7.3730095e-5)]),
        (moefuse.Activation(clamp=4.0), [(6, 1, 3.9280552)]),
        (moefuse.Activation(clamp=4.0, clamp_after=True), [(6, 1, 4)]),
        (moefuse.Activation("swigluoai"), [(1, 0, 0.84579577), (9, 9, 55.999625)]),
    ],
)
def test_known_activations(emulator, fast_math, activation, rows):
    emulator.fast_math = fast_math
    gate, up, expected = torch.tensor(rows, dtype=torch.float32).split(1, dim=1)
    out = torch.full_like(expected, torch.nan)
    _mps.activate(activation, gate, up, out)
    torch.testing.assert_close(out, expected, rtol=3e-6, atol=0)


def test_compile_fuses_the_pieces_and_leaves_the_gemms(emulator, caplog):
    def layer(x, router, gate_up, down):
        weights, ids = F.linear(x, router).softmax(-1).topk(2)
        rows = x[:, None].expand(-1, 2, -1).reshape(-1, 32, 1)
        gate, up = torch.bmm(gate_up[ids.view(-1)], rows).squeeze(-1).chunk(2, -1)
        values = torch.bmm(down[ids.view(-1)], (F.silu(gate) * up)[..., None]).squeeze(-1)
        return (values * weights.view(-1, 1)).view(-1, 2, 32).sum(1)

    arguments = randn(5, 32), randn(8, 32), randn(8, 48, 32) / 6, randn(8, 32, 24) / 5
    torch.compiler.reset()
    with caplog.at_level(logging.INFO, "moefuse"):
        result = torch.compile(layer, backend="moefuse", fullgraph=True)(*arguments)
    torch.testing.assert_close(result, layer(*arguments))
    kernels = [name for name, *_ in emulator.dispatches]
    assert kernels == ["moefuse_route", "moefuse_activate", "moefuse_reduce"]
    assert "on mps the expert GEMMs stay with PyTorch" in caplog.text


@pytest.mark.parametrize(
    ("logits", "bias", "message"),
    [
        (randn(2, 39), None, r"logits: expected shape \[T, E\] with E = 40, got \[2, 39\]"),
        (randn(2, 40).long(), None, "logits: expected float32, float16 or bfloat16, got int64"),
        (randn(2, 40), randn(40).half(), "selection_bias: expected float32 .* got float16"),
        (randn(2, 40), randn(39), r"selection_bias: .* \[40\], got float32 of shape \[39\]"),
        (randn(2, 40), randn(40).numpy(), "selection_bias: expected a tensor on mps.* got cpu"),
    ],
)
def test_route_refuses_bad_input(emulator, logits, bias, message):
    with pytest.raises(ValueError, match=message):
        moefuse.route(logits, ROUTING, bias)


def test_what_has_no_kernel_is_refused(emulator, monkeypatch):
    with pytest.raises(ValueError, match=r"gate_up: .* on mps, .* stay with PyTorch.*\.cpu\(\)"):
        moefuse.Experts(randn(2, 64, 32), randn(2, 32, 32))
    with pytest.raises(ValueError, match=r"activation: expected swiglu, .* got geglu"):
        native.activation_shader(*by_name(moefuse.Activation("geglu")), *["float32"] * 3)
    monkeypatch.setattr(Kernel, "thread_execution_width", 16)
    with pytest.raises(RuntimeError, match=r"SIMD groups of 32 lanes.* got 16"):
        moefuse.route(randn(2, 40), ROUTING, randn(40))


def test_the_selftest_reports_on_this_machine(capsys):
    assert selftest.main() == 0
    assert re.search(r"^device: .*\n(\d+) of \1 cases passed$", capsys.readouterr().out, re.M)


def test_the_selftest_names_what_failed(monkeypatch, capsys):
    def route(logits, routing, bias):
        ids, weights = moefuse.route(logits, routing, bias)
        return ids, weights * 1.00001

    monkeypatch.setattr(selftest, "route", route)
    assert selftest.main() == 1
    assert "FAILED LowerIdWinsATie: element 0: expected 0.0026041" in capsys.readouterr().out
