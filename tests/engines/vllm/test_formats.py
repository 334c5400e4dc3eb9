"""vLLM's real models, layers and weight loaders, against float64."""

from dataclasses import replace

import pytest
import torch

from checkpoints import BOUND, worst_error
from harness import DEVICE, IS_OLD, as_rank, expected, join_alone, load, tokens
from models import Model

GATE, LOGITS = "gate, top-k and experts", "top-k and experts"
WIDE = "with 16-bit activations"
CASES = {
    "bf16": (Model(), f"bf16, {GATE}"),
    "fp8": (Model(kind="fp8", hidden=256, width=256), f"fp8, {GATE}"),
    "fp8_tensor": (Model(kind="fp8_tensor"), f"fp8, {GATE}"),
    "fp8_channel": (Model(kind="fp8_channel"), f"fp8, {GATE}"),
    "mxfp4": (Model(kind="mxfp4", width=192), f"mxfp4, {GATE}"),
    "int4": (Model(kind="int4", width=192), f"int4, {GATE}"),
    "zero_points": (Model(kind="zero_points", width=192), f"int4, {GATE}"),
    "awq": (Model(kind="awq", width=256), f"int4, {GATE}"),
    # Two ranks cut its groups, so vLLM takes another method.
    "odd_awq": (Model(kind="awq", width=192), f"int4, {GATE}"),
    "w8a16": (Model(kind="w8a16", width=192), f"int8, {GATE}"),
    "w8a8": (Model(kind="w8a8", width=88), f"int8 {WIDE}, {GATE}"),
    "nvfp4": (Model(kind="nvfp4", width=160), f"nvfp4 {WIDE}, {GATE}"),
    "modelopt_nvfp4": (Model(kind="modelopt_nvfp4", width=160), f"nvfp4 {WIDE}, {GATE}"),
    "gpt_oss": (Model("gpt_oss", "gpt_oss", width=160), f"mxfp4, {LOGITS}"),
    "mixtral": (Model("mixtral"), f"bf16, {LOGITS}"),
    "deepseek": (Model("deepseek", experts=16, top_k=4), f"bf16, {GATE}"),
    "odd_bf16": (Model(width=88), f"bf16, {GATE}"),
    "odd_fp8_channel": (Model(kind="fp8_channel", width=88), f"fp8, {GATE}"),
}
each_case = pytest.mark.parametrize(("model", "how"), CASES.values(), ids=CASES)


def addresses(loaded):
    return {name: tensor.data_ptr() for name, tensor in loaded.block.named_parameters()}


@pytest.fixture
def dirty_memory():
    """Makes new tensors NaN, or all ones in their bits, so that none is right by luck."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@each_case
def test_a_layer_meets_float64_before_and_after_a_reload(tmp_path, dirty_memory, model, how):
    loaded, x = load(model, tmp_path), tokens(model)
    assert loaded.line == f"moefuse runs 1 of 1 MoE layers: {how}."
    assert worst_error(loaded(x), expected(model, x)) < BOUND

    before, other = addresses(loaded), replace(model, seed=1)
    loaded.reload(other.tensors())
    assert worst_error(loaded(x), expected(other, x)) < BOUND
    # A captured graph goes on reading these.
    assert addresses(loaded) == before


def check_fp8_activations(tmp_path, monkeypatch, name):
    monkeypatch.setenv("MOEFUSE_ACTIVATIONS", "fp8")
    model = CASES[name][0]
    loaded, x = load(model, tmp_path), tokens(model)
    error = worst_error(loaded(x), expected(model, x))
    if name == "gpt_oss" and DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] == 9:
        assert "mxfp4 with FP8 activations" in loaded.line
        assert BOUND < error < 0.1
    else:
        assert "(MOEFUSE_ACTIVATIONS is for mxfp4 on Hopper)" in loaded.line
        assert error < BOUND


@pytest.mark.parametrize("name", ["gpt_oss", "int4"])
def test_the_line_says_where_fp8_activations_apply(tmp_path, monkeypatch, name):
    check_fp8_activations(tmp_path, monkeypatch, name)


@pytest.mark.parametrize("name", ["int4", "odd_fp8_channel", "zero_points", "awq", "nvfp4"])
def test_loading_straight_into_parameters_that_were_repacked(tmp_path, name):
    model = CASES[name][0]
    loaded, x, other = load(model, tmp_path), tokens(model), replace(model, seed=1)
    loaded(x)
    loaded.model.load_weights(other.tensors().items())
    assert worst_error(loaded(x), expected(other, x)) < BOUND


@pytest.mark.skipif(IS_OLD, reason="vLLM 0.26 has no other way")
@pytest.mark.parametrize("name", ["fp8", "gpt_oss", "odd_bf16", "awq", "nvfp4"])
def test_a_reload_through_temporary_tensors(tmp_path, dirty_memory, monkeypatch, name):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    test_a_layer_meets_float64_before_and_after_a_reload(tmp_path, None, *CASES[name])


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tensor", "expert"])
@each_case
def test_ranks_add_up(tmp_path, dirty_memory, model, how, expert_parallel):
    join_alone()
    x, other, sums = tokens(model), replace(model, seed=1), torch.zeros(2, 12, model.hidden)
    for rank in range(2):
        with as_rank(rank, 2):
            parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
            loaded = load(model, tmp_path, **parallel)
            sums[0] += loaded(x)
            loaded.reload(other.tensors())
            sums[1] += loaded(x)
    assert worst_error(sums[0], expected(model, x)) < BOUND
    assert worst_error(sums[1], expected(other, x)) < BOUND


@pytest.mark.skipif(IS_OLD, reason="vLLM 0.26 refuses a shard that cuts a block")
@pytest.mark.parametrize("back_end", ["auto", "deep_gemm"], ids=["refined", "padded"])
def test_shards_that_cut_fp8_blocks(tmp_path, dirty_memory, back_end):
    join_alone()
    model = Model(kind="fp8", width=384)
    x, total = tokens(model), 0
    for rank in range(2):
        with as_rank(rank, 2):
            total += load(model, tmp_path, tensor_parallel_size=2, moe_backend=back_end)(x).float()
    assert worst_error(total, expected(model, x)) < BOUND


@pytest.mark.parametrize("name", ["bf16", "fp8", "mxfp4", "int4", "w8a16", "nvfp4"])
def test_the_parameters_are_the_only_copy(tmp_path, name):
    model = CASES[name][0]
    loaded, x = load(model, tmp_path), tokens(model)
    parameters = dict(loaded.runner.routed_experts.named_parameters())
    stored = model.block().experts.tensors.values()
    assert sum(p.nbytes for p in parameters.values()) <= sum(t.nbytes for t in stored)

    assert loaded(x).any()
    for key, parameter in parameters.items():
        if key.startswith("w2_"):
            parameter.data.zero_()
    assert not loaded(x).any()
