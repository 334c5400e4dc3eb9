"""Each family gives the output of Transformers' own block, loaded from a checkpoint and patched."""

import copy
import pickle

import pytest
import torch

import moefuse
from float64 import worst_error
from small_layer import needs_gpu
from small_models import HIDDEN, MODELS, block_output, build, last_block, probe_inputs
from twins import use_patch

# Against Transformers in float32 on the same weights. In bfloat16, the output is rounded.
BOUNDS = {torch.float32: 1e-4, torch.bfloat16: 1e-2}


@torch.no_grad()
def assert_loads(folder, model, dtype):
    """`model` is in float32, with the values that were saved."""
    block, parent = last_block(model)
    x, token_ids = probe_inputs(dtype)
    expected = block_output(block, x.float(), token_ids)
    extras = {"token_ids": token_ids} if getattr(block, "is_hash", False) else {}
    if hasattr(block, "self_attn"):
        extras["router_input"] = torch.nn.functional.rms_norm(x.float(), [HIDDEN], eps=1e-6)
    if hasattr(parent, "shared_mlp"):
        expected = expected + parent.shared_mlp(x.float())
    layer = moefuse.Layer.from_pretrained(folder, layer=1)
    if isinstance(getattr(block, "fc1_latent_proj", None), torch.nn.Linear):
        routed = layer(block.fc1_latent_proj(x.float()), router_input=x)
        actual = block.fc2_latent_proj(routed) + block.shared_experts(x.float())
    else:
        actual = layer(x, **extras)
    assert worst_error(actual, expected.double()) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", BOUNDS, ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_loaded_and_patched(tmp_path, name, dtype):
    model = build(name, dtype)
    original = copy.deepcopy(model).float()
    model.save_pretrained(tmp_path / "published", max_shard_size="200KB")
    assert_loads(tmp_path / "published", original, dtype)
    model.save_pretrained(tmp_path / "in memory", save_original_format=False)
    assert_loads(tmp_path / "in memory", original, dtype)

    report = moefuse.patch(model)
    whole = "experts" if name == "gemma4_text" else "block"
    assert {block.replaced for block in report.blocks} == {whole}, str(report)
    block, reference = last_block(model)[0], last_block(original)[0]
    if whole == "experts":
        block.router = reference.router
    x, token_ids = probe_inputs(dtype)
    expected = block_output(reference, x.float(), token_ids).double()
    assert worst_error(block_output(block, x, token_ids), expected) < BOUNDS[dtype]


@needs_gpu
@pytest.mark.parametrize("name", MODELS)
def test_patched_on_cuda(name):
    model = build(name, torch.bfloat16)
    reference = last_block(copy.deepcopy(model).float())[0]
    use_patch(model.cuda())
    block = last_block(model)[0]
    if name == "gemma4_text":
        block.router = copy.deepcopy(reference.router).cuda()
    x, token_ids = probe_inputs(torch.bfloat16)
    expected = block_output(reference, x.float(), token_ids).double()
    actual = block_output(block, x.cuda(), token_ids.cuda()).cpu()
    assert worst_error(actual, expected) < BOUNDS[torch.bfloat16]


@pytest.mark.parametrize("name", MODELS)
def test_the_whole_model_gives_the_same_logits(name):
    model = build(name)
    token_ids = probe_inputs()[1][:1, :8]
    with torch.no_grad():
        expected = model(token_ids, use_cache=False).logits.double()
        use_patch(model)
        assert worst_error(model(token_ids, use_cache=False).logits, expected) < 1e-3


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "qwen2_moe"])
def test_a_pickle_holds_a_loaded_layers_weights(tmp_path, name):
    build(name).save_pretrained(tmp_path)
    layer, x = moefuse.Layer.from_pretrained(tmp_path), probe_inputs()[0]
    expected, pickled = layer(x), pickle.dumps(layer)
    (tmp_path / "model.safetensors").unlink()
    assert torch.equal(pickle.loads(pickled)(x), expected)
    assert torch.equal(copy.copy(layer)(x), expected)


def test_the_first_moe_layer_is_the_default(tmp_path):
    folder = tmp_path / "modèle à moi"
    build("deepseek_v3").save_pretrained(folder)
    x = probe_inputs()[0]
    default = moefuse.Layer.from_pretrained(str(folder), device=torch.device("cpu"))
    assert torch.equal(default(x), moefuse.Layer.from_pretrained(folder, layer=1)(x))


@pytest.mark.parametrize("index", [0, 2, -1])
def test_a_layer_without_experts_is_refused(tmp_path, index):
    build("deepseek_v3").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"layer: .*{index}"):
        moefuse.Layer.from_pretrained(tmp_path, layer=index)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("gemma4_text", "does not read x"), ("nemotron_h:latent", "width 128 and the experts 96")],
)
def test_a_router_with_its_own_input_is_never_given_x(tmp_path, name, reason):
    build(name).save_pretrained(tmp_path)
    layer, x = moefuse.Layer.from_pretrained(tmp_path), probe_inputs()[0]
    for call in (layer, layer.route, copy.deepcopy(layer)):
        with pytest.raises(ValueError, match=f"router_input: expected one, .*{reason}"):
            call(x)
