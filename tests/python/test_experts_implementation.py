"""`experts_implementation="moefuse"`, and models whose experts are FP8."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8

import moefuse
from float64 import worst_error
from small_models import HIDDEN, block_output, build, last_block, probe_inputs
from test_patch import storages_of
from twins import FRONTS, assert_same_logits


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "nemotron_h", "gemma4_text"])
def test_from_pretrained(tmp_path, name):
    original = build(name)
    original.save_pretrained(tmp_path)
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(tmp_path, experts_implementation="moefuse")
    assert_same_logits(model, original)
    assert hasattr(last_block(model)[0].experts, "moefuse")


@pytest.mark.parametrize("name", ["deepseek_v4", "glm5_next", "minimax_m3_vl", "gpt_oss"])
def test_each_kind_of_clamp_in_bf16(name):
    experts = last_block(build(name, torch.bfloat16))[0].experts
    reference = copy.deepcopy(experts).float()
    experts.config._experts_implementation = "moefuse"
    x = probe_inputs(torch.bfloat16)[0][0]
    ids, weights = torch.arange(48).view(24, 2) % 6, torch.rand(24, 2)
    with torch.no_grad():
        expected = reference(x.float(), ids, weights).double()
        assert worst_error(experts(x, ids, weights), expected) < 1e-2


def test_an_unknown_activation_is_an_error():
    model = build("mixtral", hidden_act="tanh")
    model.set_experts_implementation("moefuse")
    with torch.no_grad(), pytest.raises(ValueError, match=r"activation: .* got Tanh"):
        model(probe_inputs()[1])


def test_it_compiles_before_any_call_and_lets_go_of_old_weights():
    torch.compiler.reset()
    model = build("mixtral")
    original = copy.deepcopy(model)
    model.set_experts_implementation("moefuse")
    assert_same_logits(torch.compile(model, fullgraph=True, backend="aot_eager"), original)
    torch.compiler.reset()

    model = build("mixtral")
    model.set_experts_implementation("moefuse")
    assert_same_logits(model, original)
    before = storages_of(last_block(model)[0])
    model.half()
    assert all(storage.expired() for storage in before)


@pytest.mark.full
@pytest.mark.parametrize("imports", ["moefuse, {}", "{}, moefuse"])
def test_it_is_registered_whichever_is_imported_first(imports):
    code = f"""
import {imports.format("transformers.integrations.finegrained_fp8 as fp8")}
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
assert "moefuse" in ALL_EXPERTS_FUNCTIONS and "moefuse" in fp8.ALL_FP8_EXPERTS_FUNCTIONS
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture
def fp8_model(monkeypatch):
    """Transformers' FP8 modules. Their Triton kernel needs a GPU, so PyTorch stands in for it."""

    def linear(x, weight, scales, *_, **__):
        blocks = torch.kron(scales, torch.ones(HIDDEN, HIDDEN))
        return (x.float() @ (weight.float() * blocks).T).to(x.dtype)

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", linear)
    model = build("deepseek_v3", moe_intermediate_size=HIDDEN)
    config = transformers.FineGrainedFP8Config()
    finegrained_fp8.replace_with_fp8_linear(model, ["self_attn", "layers.0"], config, True)
    block = last_block(model.eval())[0]
    for module in (block.experts, block.shared_experts):
        for name, tensor in module.to_empty(device="cpu").state_dict().items():
            is_scale = name.endswith("scale_inv")
            tensor.copy_(
                (0.5 + torch.rand(tensor.shape)) / 8 if is_scale else torch.randn(tensor.shape)
            )
    assert block.experts.gate_up_proj.dtype == torch.float8_e4m3fn
    return model


def test_fp8_experts(fp8_model):
    block = last_block(fp8_model)[0]
    expected = block_output(block, *probe_inputs()).double()
    fp8_model.set_experts_implementation("moefuse")
    block.experts.linear = None
    assert worst_error(block_output(block, *probe_inputs()), expected) < 1e-4


def test_an_fp8_block_is_patched(fp8_model):
    block = last_block(fp8_model)[0]
    expected = block_output(block, *probe_inputs()).double()
    assert [outcome.replaced for outcome in moefuse.patch(fp8_model).blocks] == ["block"]
    assert worst_error(block_output(block, *probe_inputs()), expected) < 1e-4


@pytest.mark.parametrize("front", FRONTS)
def test_mxfp8_scales_are_exponents(monkeypatch, device, front):
    def decoded(codes, exponents):
        return codes.float() * torch.exp2(exponents.float() - 127).repeat_interleave(32, -1)

    def linear(x, weight, scales, *_, **__):
        return (x.float() @ decoded(weight, scales).T).to(x.dtype)

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", linear)
    model = build("deepseek_v3", torch.bfloat16, moe_intermediate_size=HIDDEN)
    reference = last_block(copy.deepcopy(model).float())[0]
    config = transformers.FineGrainedFP8Config(weight_block_size=(1, 32))
    left = ["lm_head", "model.layers.0", "model.layers.1.self_attn"]
    finegrained_fp8.replace_with_fp8_linear(model, left, config, True)
    block = last_block(model.eval())[0]
    for name, weight in reference.named_parameters():
        if "experts" in name:
            codes = torch.randn(weight.shape).to(torch.float8_e4m3fn)
            exponents = torch.randint(122, 126, weight[..., ::32].shape, dtype=torch.uint8)
            weight.data = decoded(codes, exponents)
            owner, _, attribute = name.rpartition(".")
            for key, tensor in ((attribute, codes), (f"{attribute}_scale_inv", exponents)):
                setattr(block.get_submodule(owner), key, torch.nn.Parameter(tensor, False))

    FRONTS[front](model.to(device))
    x, token_ids = probe_inputs(torch.bfloat16)
    expected = block_output(reference, x.float(), token_ids).double()
    assert worst_error(block_output(block, x.to(device), token_ids), expected) < 1e-2
