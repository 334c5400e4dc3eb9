"""What `moefuse.patch` promises beyond each family's output."""

import copy
import io
import re

import huggingface_hub
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import moefuse
from float64 import worst_error
from small_layer import needs_gpu
from small_models import (
    MIXTRAL,
    QWEN,
    block_output,
    build,
    last_block,
    probe_inputs,
)
from twins import (
    TOKENS,
    assert_same_logits,
    logits_of,
    operator_calls,
    patched,
    use_patch,
)


def storages_of(module):
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in module.state_dict().values()]


def assert_left_alone(model, reason):
    block = last_block(model)[0]
    kinds = type(block), type(block.experts)
    with pytest.warns(UserWarning, match=reason):
        report = moefuse.patch(model)
    assert report.blocks[-1].replaced is None
    assert (type(block), type(block.experts)) == kinds
    return report


def test_the_report():
    model = build("mixtral", num_hidden_layers=5)
    model.model.layers[4].mlp.experts.act_fn = torch.nn.Tanh()
    assert str(assert_left_alone(model, "output differs")).splitlines()[:3] == [
        "moefuse runs 4 of 5 MoE blocks",
        "  4 replaced whole: model.layers.0.mlp, model.layers.1.mlp, ..., model.layers.3.mlp",
        "  1 left alone: model.layers.4.mlp",
    ]


def test_a_model_without_experts_gets_a_warning():
    with pytest.warns(UserWarning, match="0 of 0 MoE blocks"):
        moefuse.patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"model: .* got str"):
        moefuse.patch("gpt2")


def test_neither_the_router_nor_the_experts_run_in_pytorch():
    model, original = patched("deepseek_v3")
    for child in ("gate", "experts", "shared_experts"):
        getattr(last_block(model)[0], child).forward = None
    with operator_calls() as calls:
        assert_same_logits(model, original)
    assert calls == ["moe"]


def test_patching_twice_changes_nothing():
    model, original = patched("mixtral")
    kind = type(last_block(model)[0])
    assert [block.replaced for block in moefuse.patch(model).blocks] == ["block"] * 2
    assert type(last_block(model)[0]) is kind
    assert_same_logits(model, original)


def test_patching_leaves_the_random_state_alone():
    model = build("mixtral", router_jitter_noise=0.5).train()
    state = torch.get_rng_state()
    use_patch(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("name", "child", "attribute", "value", "reason"),
    [
        ("qwen3_moe", "gate", "norm_topk_prob", False, "its router gives other"),
        ("deepseek_v3", "gate", "topk_group", 3, "its router gives other"),
        ("deepseek_v3", "gate", "routed_scaling_factor", 1.0, "output differs"),
        ("deepseek_v4", "experts", "limit", 10.0, "output differs"),
        ("deepseek_v4", "shared_experts", "limit", float("inf"), "output differs"),
        ("gpt_oss", "experts", "alpha", 1.0, "output differs"),
        ("mixtral", "experts", "act_fn", torch.nn.GELU(), "output differs"),
        ("nemotron_h:latent", "experts", "act_fn", torch.nn.ReLU(), "output differs"),
    ],
)
def test_a_block_that_differs_is_left_alone(name, child, attribute, value, reason, dtype):
    model = build(name, dtype)
    setattr(getattr(last_block(model)[0], child), attribute, value)
    assert_left_alone(model, reason)


def test_probes_reach_the_clamps_with_small_weights():
    model = build("deepseek_v4", swiglu_limit=10.0)
    experts = last_block(model)[0].experts
    experts.gate_up_proj.data *= 1e-3
    last_block(model)[0].shared_experts.down_proj.weight.data.zero_()
    experts.limit = float("inf")
    assert_left_alone(model, "output differs")


def test_a_bf16_router_that_flips_near_ties_is_no_mismatch():
    model = build("qwen3_moe", torch.bfloat16, num_experts=256, num_experts_per_tok=10)
    router = last_block(model)[0].gate
    x = probe_inputs(torch.bfloat16)[0]
    narrow, wide = router(x)[2], copy.deepcopy(router).float()(x.float())[2]
    assert not torch.equal(narrow.sort().values, wide.sort().values)
    assert {block.replaced for block in moefuse.patch(model).blocks} == {"block"}


def test_a_tensor_that_the_layer_would_ignore_leaves_the_block_alone():
    assert_left_alone(build("deepseek_v2", mlp_bias=True), r"no use for: shared_experts.*\.bias")


def test_offloaded_weights_leave_the_block_alone():
    assert_left_alone(build("mixtral").to("meta"), "offloaded")


@pytest.mark.parametrize(("name", "options"), [("phimoe", MIXTRAL), ("flex_olmo", QWEN)])
def test_an_unknown_family_has_its_experts_replaced(name, options):
    model = build(name, **options)
    original = copy.deepcopy(model)
    report = moefuse.patch(model)
    assert [block.replaced for block in report.blocks] == ["experts"] * 2
    assert f'got "{name}"' in report.blocks[0].reason
    last_block(model)[0].experts.act_fn = None
    assert_same_logits(model, original)


def test_an_unknown_activation_is_refused_by_name():
    assert_left_alone(build("mixtral", hidden_act="tanh"), r"activation: .* got Tanh")


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss", "deepseek_v4:table"])
def test_generate(name):
    model, original = patched(name)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **options), original.generate(TOKENS, **options))


@pytest.mark.parametrize("name", ["mixtral", "minimax_m2", "gpt_oss", "deepseek_v4"])
def test_router_logits_are_still_returned(name):
    with torch.no_grad():
        ours, theirs = (m(TOKENS, output_router_logits=True).router_logits for m in patched(name))
    assert theirs
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_state_dict_and_save_pretrained(tmp_path, name):
    model, original = patched(name)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)
    model.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded.state_dict(), original.state_dict(), atol=0, rtol=0)


def test_copies_and_pickles_have_their_own_weights():
    model, original = patched("deepseek_v3")
    assert_same_logits(model, original)
    file = io.BytesIO()
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    last_block(model)[0].experts.down_proj.data.zero_()
    for other in copies:
        assert type(last_block(other)[0]) is type(last_block(model)[0])
        assert_same_logits(other, original)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", ["deepseek_v3", "llama4_text", "gpt_oss"])
def test_new_weights_take_effect(name, assign):
    model, original = patched(name, torch.bfloat16)
    block, reference = last_block(model)[0], last_block(original)[0]
    x, token_ids = probe_inputs(torch.bfloat16)
    block_output(block, x, token_ids)
    state = {key: tensor.flip(0) for key, tensor in reference.state_dict().items()}
    block.load_state_dict(state, assign=assign)
    reference.float().load_state_dict(state)
    expected = block_output(reference, x.float(), token_ids).double()
    assert worst_error(block_output(block, x, token_ids), expected) < 1e-2


def test_no_weights_are_held_twice():
    model = build("deepseek_v3")
    block = last_block(model)[0]
    moefuse.patch(model)
    block_output(block, *probe_inputs())
    before = storages_of(block)
    model.to(torch.bfloat16)
    assert all(storage.expired() for storage in before)

    block_output(block, *probe_inputs(torch.bfloat16))
    before = storages_of(block)
    del model, block
    assert all(storage.expired() for storage in before)


def test_to_another_dtype():
    model, original = patched("deepseek_v3")
    block, reference = last_block(model.half())[0], last_block(original.half().float())[0]
    x, token_ids = probe_inputs(torch.float16)
    with torch.inference_mode():
        actual = block(x)
    assert worst_error(actual, block_output(reference, x.float(), token_ids).double()) < 1e-2

    with pytest.warns(UserWarning, match="back to Transformers: .*float64"):
        assert_same_logits(model.double(), original.double(), bound=1e-12)


@needs_gpu
def test_what_the_gpu_refuses_stays_with_transformers():
    assert_left_alone(build("mixtral").cuda(), "on the GPU")
    block, reference = (last_block(model.cuda())[0] for model in patched("mixtral"))
    x = probe_inputs()[0].cuda()
    with torch.no_grad(), pytest.warns(UserWarning, match="on the GPU"):
        torch.testing.assert_close(block(x), reference(x))


def test_no_parameter_is_moved_or_replaced():
    def places(model):
        tensors = model.state_dict(keep_vars=True).items()
        return [(n, id(t), t.data_ptr(), t.untyped_storage().nbytes()) for n, t in tensors]

    model = build("qwen2_moe")
    before, modules = places(model), list(model.named_modules())
    moefuse.patch(model)
    logits_of(model)
    assert places(model) == before
    assert list(model.named_modules()) == modules


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss", "gemma4_text"])
def test_unpatch_leaves_no_trace(name):
    model, original = patched(name)
    logits_of(model)
    moefuse.unpatch(model)
    for ours, theirs in zip(model.modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert torch.equal(logits_of(model), logits_of(original))


def test_an_argument_that_the_block_does_not_take_is_refused():
    block = last_block(patched("qwen2_moe")[0])[0]
    x, counts = probe_inputs()[0], torch.zeros(12, dtype=torch.int64)
    with pytest.raises(TypeError, match="counts"):
        block(x, counts=counts)
    with pytest.raises(TypeError, match="positional"):
        block(x, counts)


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
def test_a_blocks_second_result_is_there_for_gradients_and_hooks(name):
    block, reference = (last_block(model)[0] for model in patched(name))
    x = probe_inputs()[0]
    theirs = reference(x)
    torch.testing.assert_close(block(x)[1], theirs[1])
    with torch.no_grad():
        assert block(x)[1] is None
        block.register_forward_hook(lambda *_: None)
        ours = block(x)
    torch.testing.assert_close(ours[1], theirs[1])


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss", "llama4_text"])
def test_a_call_without_gradients_takes_any_strides(name):
    block, x = last_block(patched(name)[0])[0], probe_inputs()[0]
    for view in (x, x[:1, -1:], x[:, -1:], x[:, :5], x.transpose(0, 1)):
        expected = block(view)
        with torch.no_grad():
            actual = block(view)
        if name != "qwen2_moe":
            expected, actual = expected[0], actual[0]
        assert torch.equal(actual, expected)


def test_progress_shows_once_patching_takes_long(monkeypatch, capsys):
    model = build("mixtral")
    monkeypatch.setattr("moefuse._transformers.patch._QUIET_SECONDS", 3600)
    moefuse.patch(model)
    assert capsys.readouterr().err == ""

    monkeypatch.setattr("moefuse._transformers.patch._QUIET_SECONDS", 0)
    moefuse.patch(model)
    assert re.search("Patching MoE blocks: 100%.* 2/2 ", capsys.readouterr().err)
    with huggingface_hub.utils.disable_progress_bars():
        moefuse.patch(model)
    assert capsys.readouterr().err == ""
