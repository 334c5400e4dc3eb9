"""What particular releases do otherwise than Transformers does when it saves their family."""

import json
import re

import pytest
import torch

import moefuse
from small_models import HIDDEN, MODELS, build, probe_inputs
from test_checkpoint_settings import edit_config
from test_families import assert_loads
from test_published_formats import read, rewrite


def saved(folder, name, **options):
    model = build(name, **options)
    model.save_pretrained(folder, save_original_format=False)
    return model, read(folder)


def test_longcat_names_only_its_class(tmp_path):
    model, _ = saved(tmp_path, "longcat_flash")
    edit_config(tmp_path, lambda config: config.pop("model_type"))
    assert_loads(tmp_path, model, torch.float32)


# With these widths, one stack or the other is square.
@pytest.mark.parametrize("width", [HIDDEN // 2, HIDDEN])
def test_qwen3_vl_is_published_transposed(tmp_path, width):
    model, stored = saved(tmp_path, "qwen3_vl_moe", moe_intermediate_size=width)
    assert_loads(tmp_path, model, torch.float32)
    rewrite(tmp_path, stored | {k: t.mT for k, t in stored.items() if ".experts." in k})
    assert_loads(tmp_path, model, torch.float32)


def test_qwen4_moe_has_the_block_of_qwen4_exp(tmp_path):
    model, stored = saved(tmp_path, "qwen4_exp_text")
    rewrite(tmp_path, stored, model_type="qwen4_moe_text")
    assert_loads(tmp_path, model, torch.float32)


def test_mistral4_has_static_fp8_stacks(tmp_path):
    model, stored = saved(tmp_path, "mistral4")
    for name, weights in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            scales = weights.abs().amax((1, 2), keepdim=True) / 448
            stored[name] = (weights / scales).to(torch.float8_e4m3fn)
            stored |= {f"{name}_scale_inv": scales, f"{name}_activation_scale": torch.ones(16)}
            weights.copy_(stored[name].float() * scales)
    options = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    rewrite(tmp_path, stored, quantization_config=options)
    assert_loads(tmp_path, model, torch.float32)


@pytest.mark.parametrize(
    ("name", "block"),
    [("mixtral", "block_sparse_moe."), ("gemma4_text", ""), ("gemma4_text", "moe.")],
)
def test_experts_that_a_quantiser_has_split(tmp_path, name, block):
    model, stored = saved(tmp_path, name)
    split = {}
    for key, tensor in stored.items():
        if not (found := re.fullmatch(r"(.*\d\.)(?:mlp\.)?experts\.(\w+)_proj", key)):
            split[key.replace("mlp.gate.", f"{block}gate.")] = tensor
            continue
        words = found[2].split("_")
        for expert, matrices in enumerate(tensor):
            for word, matrix in zip(words, matrices.chunk(len(words)), strict=True):
                split[f"{found[1]}{block}experts.{expert}.{word}_proj.weight"] = matrix.clone()
    rewrite(tmp_path, split)
    assert_loads(tmp_path, model, torch.float32)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("deepseek_v3", "model.layers.2."),
        ("glm4_moe_lite", "model.layers.2."),
        ("deepseek_v4", "mtp.0."),
    ],
)
def test_the_draft_layer_after_the_last(tmp_path, name, prefix):
    _, stored = saved(tmp_path, name)
    x = probe_inputs()[0]
    expected = moefuse.Layer.from_pretrained(tmp_path, layer=1)(x)
    rewrite(tmp_path, stored, num_nextn_predict_layers=1)
    with pytest.raises(ValueError, match="got 2, a draft layer whose tensors were left out"):
        moefuse.Layer.from_pretrained(tmp_path, layer=2)
    rewrite(tmp_path, {k.replace("model.layers.1.", prefix): t for k, t in stored.items()})
    assert torch.equal(moefuse.Layer.from_pretrained(tmp_path, layer=2)(x), expected)
    with pytest.raises(ValueError, match="got 3, which does not exist"):
        moefuse.Layer.from_pretrained(tmp_path, layer=3)


def test_deepseek_v4_visions_table_layers_take_text_alone(tmp_path):
    model = build("deepseek_v4:table")
    model.save_pretrained(tmp_path)
    stored = {name.removeprefix("model."): tensor for name, tensor in read(tmp_path).items()}
    count = MODELS["deepseek_v4"]["n_routed_experts"]
    biases = {f"layers.1.ffn.gate.{word}": torch.randn(count) for word in ("bias", "bias_vl")}
    rewrite(tmp_path, stored | biases)
    assert_loads(tmp_path, model, torch.float32)
    layer, (x, token_ids) = moefuse.Layer.from_pretrained(tmp_path, layer=1), probe_inputs()
    with pytest.raises(ValueError, match="bias_rows"):
        layer(x, token_ids=token_ids, bias_rows=torch.ones_like(token_ids))


def test_an_index_may_pass_100_mb(tmp_path):
    model, stored = saved(tmp_path, "mixtral")
    (tmp_path / "model.safetensors").rename(tmp_path / "shard")
    names = [*stored, *(f"other.{n}.{'x' * 10_000}" for n in range(12_000))]
    index = {"metadata": {"sizes": [{}]}, "weight_map": dict.fromkeys(names, "shard")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_loads(tmp_path, model, torch.float32)
