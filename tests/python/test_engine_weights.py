"""What the engines' plug-ins share. `make test-engines` runs them in the engines themselves."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import moefuse
from moefuse._engines import Declined, activations, enabled
from moefuse._engines.binding import Binding
from moefuse._engines.parts import in_parts, longest_part
from moefuse._engines.report import summary
from moefuse._engines.weights import Recipe

E, H, WIDTH, T = 3, 64, 24, 5


@pytest.mark.parametrize(("value", "meaning"), [("1", True), ("True", True), ("0", False)])
def test_the_switch(monkeypatch, value, meaning):
    monkeypatch.setenv("MOEFUSE_ENABLE", value)
    assert enabled() is meaning


def test_a_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("MOEFUSE_ENABLE", "yes please")
    with pytest.raises(ValueError, match="MOEFUSE_ENABLE: expected 1 or 0"):
        enabled()


def test_the_activations_are_fp8_or_nothing(monkeypatch):
    assert activations() is None
    monkeypatch.setenv("MOEFUSE_ACTIVATIONS", "int8")
    with pytest.raises(ValueError, match="MOEFUSE_ACTIVATIONS: expected fp8 or nothing"):
        activations()


def test_the_switch_imports_nothing_heavy():
    code = "import sys, moefuse._engines; assert not {'torch', 'tvm_ffi'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_log_line():
    assert summary("vLLM", ["a"] * 2, []) == "moefuse runs 2 of 2 MoE layers: a."
    assert summary("vLLM", [], ["b"]) == "moefuse runs 0 of 1 MoE layers. vLLM runs 1: b."
    assert summary("vLLM", "abb", "c").startswith("moefuse runs 3 of 4 MoE layers: b (2); a (1).")
    assert summary("vLLM", [], []).startswith("moefuse runs nothing")


def test_a_block_that_the_library_would_misread_is_declined():
    with pytest.raises(Declined, match="96 x 96"):
        Recipe("fp8", scale="weight_scale", block=(96, 96))


def quantised(format, rows, columns):
    """Codes, a scale for each row, and their values."""
    scale = torch.rand(E, rows) / 16
    if format == "fp8":
        codes = torch.randn(E, rows, columns).to(torch.float8_e4m3fn)
        return codes, scale, codes.double() * scale[..., None]
    codes = torch.randint(16, (E, rows, columns), dtype=torch.uint8)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).view(torch.int32)
    return packed, scale, (codes.double() - 8) * scale[..., None]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_padding_computes_the_same(format, interleaved):
    torch.manual_seed(0)
    module = SimpleNamespace(w13_bias=torch.randn(E, 2 * WIDTH))
    module.w13_weight, module.w13_scale, gate_up = quantised(format, 2 * WIDTH, H)
    module.w2_weight, module.w2_scale, down = quantised(format, H, WIDTH)
    x, ids = torch.randn(T, H), torch.randint(E, (T, 1))
    rows = (gate_up[ids[:, 0]] @ x.double()[..., None])[..., 0] + module.w13_bias[ids[:, 0]]
    gate, up = (rows[:, 0::2], rows[:, 1::2]) if interleaved else rows.chunk(2, -1)
    expected = (down[ids[:, 0]] @ (gate * gate.sigmoid() * up)[..., None])[..., 0]

    recipe = Recipe(format, scale="scale", interleaved=interleaved)
    vars(module).update(recipe.padding(module))
    assert recipe.padding(module) == {}
    actual = recipe.experts(recipe.tensors(module))(x, ids, torch.ones(T, 1))
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-5)


def test_a_binding_follows_its_tensors():
    recipe = Recipe("fp32", activation=moefuse.Activation("relu2"))
    module = SimpleNamespace(w13_weight=torch.randn(E, 32, H), w2_weight=torch.randn(E, H, 32))
    binding = Binding(recipe.experts)
    call = torch.randn(T, H), torch.randint(E, (T, 1)), torch.ones(T, 1)
    experts = binding(recipe.tensors(module))
    before = experts(*call)
    assert binding(recipe.tensors(module)) is experts
    module.w2_weight = 2 * module.w2_weight
    assert torch.equal(binding(recipe.tensors(module))(*call), 2 * before)


def test_a_long_batch_runs_in_equal_parts():
    assert [longest_part(32, 4), longest_part(128, 8)] == [8192, 16384]
    x, sizes = torch.randn(11, H), []

    def add(x, other, *, out, pair):
        sizes.append(len(x))
        assert pair[1] is None
        torch.add(x, other + pair[0], out=out)

    assert torch.equal(in_parts(add, 5, x, x, pair=(x, None)), 3 * x)
    assert sizes == [3, 4, 4]
