"""What else a folder can say about a layer's maths is obeyed as in Transformers, or refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import moefuse
from small_models import build, probe_inputs
from test_families import assert_loads
from test_published_formats import publish, read, reference_in, rewrite
from twins import ON_EXPERTS, with_lora


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v4:table", "step3p7"])
def test_a_layer_whose_experts_were_copied_outlives_its_file(tmp_path, name):
    build(name).save_pretrained(tmp_path)
    layer, (x, token_ids) = moefuse.Layer.from_pretrained(tmp_path, layer=1), probe_inputs()
    extras = {"token_ids": token_ids} if "table" in name else {}
    before = layer(x, **extras)
    (tmp_path / "other").write_bytes(bytes((tmp_path / "model.safetensors").stat().st_size))
    shutil.copyfile(tmp_path / "other", tmp_path / "model.safetensors")
    assert torch.equal(layer(x, **extras), before)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ernie4_5_moe", {"num_experts_per_tok": 2}),
        ("hunyuan_v1_moe", {"num_experts_per_tok": 2}),
        ("longcat_flash", {"num_experts_per_tok": 2}),
        ("kimi_linear", {"num_experts_per_tok": 2, "norm_topk_prob": False}),
        ("step3p7", {"moe_top_k": 2}),
    ],
)
def test_the_setting_that_transformers_obeys_wins(tmp_path, name, settings):
    build(name).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.get("text_config", config).update(settings))
    assert_loads(tmp_path, reference_in(tmp_path, name), torch.float32)


def test_a_layer_may_have_settings_of_its_own(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    overrides = {"01": {"num_experts_per_tok": 5, "norm_topk_prob": False}}
    edit_config(tmp_path, lambda config: config.update(per_layer_config=overrides))
    assert_loads(tmp_path, build("qwen3_moe", **overrides["01"]), torch.float32)
    ids, _ = moefuse.Layer.from_pretrained(tmp_path, layer=0).route(probe_inputs()[0])
    assert ids.shape[-1] == 3


def test_identity_experts_need_no_matrices(tmp_path):
    model = build("longcat_flash")
    model.save_pretrained(tmp_path, save_original_format=False)
    stored = read(tmp_path)
    rewrite(tmp_path, stored | {k: t[:6] for k, t in stored.items() if "experts.gate_up" in k})
    assert_loads(tmp_path, model, torch.float32)


def test_a_shared_expert_beside_the_block_is_never_dropped(tmp_path):
    build("granitemoehybrid", shared_intermediate_size=1024).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.pop("shared_intermediate_size"))
    with pytest.raises(OSError, match=r"shared_mlp\.input_linear\.weight is in the MoE block"):
        moefuse.Layer.from_pretrained(tmp_path)


def test_weights_under_another_name_are_refused(tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(transformers_weights="tuned.safetensors"))
    with pytest.raises(ValueError, match=r'transformers_weights: .* got "tuned.safetensors"'):
        moefuse.Layer.from_pretrained(tmp_path)


def test_an_adapter_beside_the_model_is_refused_if_it_touches_the_block(tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    modules = ["0.self_attn.q_proj", "1.mlp.experts"]
    names = [f"base_model.model.model.layers.{module}.lora_A.weight" for module in modules]
    save_file({name: torch.ones(1) for name in names}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    moefuse.Layer.from_pretrained(tmp_path, layer=0)
    with pytest.raises(ValueError, match=r"adapter_model.safetensors: .*1\.mlp\.experts\.lora_A"):
        moefuse.Layer.from_pretrained(tmp_path, layer=1)


ON_ATTENTION = {"target_modules": ["q_proj", "self_attn.v_proj"]}
ON_THE_BLOCK = {
    "experts": ON_EXPERTS,
    "router": ON_ATTENTION | {"modules_to_save": ["gate"]},
    "shared expert": {"target_modules": ["q_proj", "shared_expert_gate"]},
    "pattern": {"target_modules": r".*(self_attn|shared_expert)\.\w+_proj"},
    "every linear": {"target_modules": "all-linear"},
}
BOTH_FILES = pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "pickle"])


@BOTH_FILES
@pytest.mark.parametrize("targets", ON_THE_BLOCK)
def test_pefts_adapter_on_the_block_is_refused(tmp_path, targets, safe):
    build("qwen2_moe").save_pretrained(tmp_path)
    adapted = with_lora(build("qwen2_moe"), **ON_THE_BLOCK[targets])
    adapted.save_pretrained(tmp_path, safe_serialization=safe)
    with pytest.raises(ValueError, match=r"adapter_model\.\w+: expected an adapter that is merged"):
        moefuse.Layer.from_pretrained(tmp_path, layer=1)


@BOTH_FILES
def test_pefts_adapter_on_every_bias_is_refused(tmp_path, safe):
    build("gpt_oss").save_pretrained(tmp_path)
    adapted = with_lora(build("gpt_oss"), bias="all", **ON_ATTENTION)
    adapted.save_pretrained(tmp_path, safe_serialization=safe)
    with pytest.raises(ValueError, match="expected an adapter that is merged"):
        moefuse.Layer.from_pretrained(tmp_path, layer=1)


@BOTH_FILES
def test_pefts_adapter_on_attention_leaves_the_layer_as_it_is(tmp_path, safe):
    build("qwen2_moe").save_pretrained(tmp_path)
    x = probe_inputs()[0]
    before = moefuse.Layer.from_pretrained(tmp_path, layer=1)(x)
    with_lora(build("qwen2_moe"), **ON_ATTENTION).save_pretrained(tmp_path, safe_serialization=safe)
    assert torch.equal(moefuse.Layer.from_pretrained(tmp_path, layer=1)(x), before)


FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
WEIGHTS = FP8 | {"strategy": "channel", "dynamic": False}
INPUTS = FP8 | {"strategy": "token", "dynamic": True}
ATTENTION = r"re:model\.layers\.(0|1)\.self_attn\.(q|k)_proj$"


def transform(location, target="Linear"):
    use = {"targets": [target], "location": location, "inverse": False, "ignore": []}
    return {"transform_config": {"config_groups": {"R1.a": {"type": "hadamard", "apply": [use]}}}}


def second_group(target="re:.*experts.*", **changes):
    group = {"targets": ["Linear"], "weights": WEIGHTS, "input_activations": INPUTS}
    return {"config_groups": {"group_0": group, "other": group | {"targets": [target]} | changes}}


@pytest.fixture(scope="module")
def compressed_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    return folder, publish(folder, "fp8-channels")


def with_options(folder, copy, options):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    edit_config(copy, lambda config: config["quantization_config"].update(options))
    return copy


@pytest.mark.parametrize(
    "options",
    [
        {"transform_config": {}, "sparsity_config": {}, "moe_sparsity_config": None},
        transform("weight_input"),
        transform("q_attn", "re:.*"),
        transform("input", ATTENTION),
        second_group(),
        second_group(input_activations=INPUTS | {"type": "int", "dynamic": False}),
        second_group(weights=WEIGHTS | {"strategy": "tensor"}),
        transform("input", "model.layers.0.mlp.experts.0.down_proj"),
        second_group(ATTENTION, weights=WEIGHTS | {"strategy": "tensor"}, output_activations=FP8),
        {"moe_sparsity_config": {"method": "prune", "num_experts": [12, 12]}},
    ],
)
def test_what_leaves_the_layer_as_it_is_loads(compressed_model, tmp_path, options):
    folder, reference = compressed_model
    assert_loads(with_options(folder, tmp_path, options), reference, torch.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (transform("input"), r'transform_config.config_groups.R1.a.apply.0.location: .* "input"'),
        (transform("output", "re:.*(attn|down_proj)"), 'location: .* got "output"'),
        (transform("input", "re:.*attn.*|.*mlp.*"), 'location: .* got "input"'),
        (transform("input", "re:(?!.*attn).*"), 'location: .* got "input"'),
        (transform("input", r"re:model\.layers\.1?0?\.mlp"), 'location: .* got "input"'),
        ({"transform_config": {"rotate": True}}, "transform_config.config_groups: expected"),
        (second_group(output_activations=INPUTS), "other.output_activations: expected null"),
        (second_group(weights=WEIGHTS | {"dynamic": True}), "weights.dynamic: expected false"),
        (second_group(weights=WEIGHTS | {"type": "int"}), "weights.type: expected float"),
        (second_group(weights=WEIGHTS | {"actorder": "group"}), 'actorder: .* got "group"'),
        ({"config_groups": {"MXFP4": ["Linear"]}}, "config_groups.MXFP4: expected an object"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format: "),
        ({"moe_sparsity_config": {"num_experts": [7, 7]}}, "num_experts.0: expected 12, got 7"),
        ({"quant_method": "fp8", "scale_fmt": "e4m3"}, "scale_fmt: expected float or ue8m0"),
    ],
)
def test_what_changes_the_maths_is_refused_by_name(compressed_model, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        moefuse.Layer.from_pretrained(with_options(compressed_model[0], tmp_path, options))


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_the_outer_settings_hide_those_of_the_text_model(compressed_model, tmp_path, key):
    def wrap(config):
        options = config.pop("quantization_config")
        config[key] = options | transform("input")
        config["text_config"] = {key: options | {"transform_config": {}}}

    edit_config(with_options(compressed_model[0], tmp_path, {}), wrap)
    with pytest.raises(ValueError, match=f"{key}.transform_config"):
        moefuse.Layer.from_pretrained(tmp_path)
