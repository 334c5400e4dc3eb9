"""Quantisers' layouts load, and whatever is wrong in their tensors or configs is named."""

import functools
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import save_file

import moefuse
from dialects import (
    ASYMMETRIC,
    AWQ,
    DIALECTS,
    NVFP4,
    WHOLE,
    awq,
    gptq,
    gptq_config,
    method,
    mixed,
    nvfp4,
    pack_quantized,
)
from small_layer import needs_gpu
from small_models import build, last_block
from test_checkpoint_settings import edit_config
from test_families import assert_loads
from test_published_formats import compressed, copy_of, publish_as, read, rewrite

BLOCK = "model.layers.1.mlp."


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives a dialect's folder, and a float32 model of the same values."""

    @functools.cache
    def publish(dialect):
        folder = tmp_path_factory.mktemp(dialect)
        return folder, publish_as(folder, *DIALECTS[dialect])

    return publish


def copied(published, dialect, folder):
    shutil.copytree(published(dialect)[0], folder, dirs_exist_ok=True)
    return read(folder)


def run(*arguments):
    command = [os.environ.get("MOEFUSE_COMMAND", "moefuse"), *arguments, "--layer=1"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect(published, dialect):
    assert_loads(*published(dialect), torch.float32)


@needs_gpu
@pytest.mark.parametrize("dialect", ["awq", "zero-points", "w8a16", "nvfp4", "autofp8"])
def test_dialect_passes_the_check_on_cuda(published, dialect):
    output = run("check", published(dialect)[0], "--device=cuda", "--tokens=1,64,513")
    assert output.endswith("\npassed\n")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_wrong_shape_or_dtype_names_the_file_and_the_tensor(published, tmp_path, dialect):
    stored = copied(published, dialect, tmp_path)
    stored = {name: tensor for name, tensor in stored.items() if "layers.1." in name}
    pattern = (
        r"(experts\.0\.(gate_proj|w1)|experts\.2\.(down_proj|w2)|moe\.up_proj|shared.*down_proj)\."
    )
    names = [name for name in stored if re.search(pattern, name)]
    assert len(names) >= 4
    for name in names:
        right = stored[name]
        longer = torch.zeros(
            *right.shape[:-1], 2 * (*right.shape[-1:], 1)[0] + 1, dtype=right.dtype
        )
        for wrong in (longer, right.flatten()[:0], torch.zeros(right.shape, dtype=torch.float64)):
            save_file(stored | {name: wrong}, tmp_path / "model.safetensors")
            with pytest.raises(
                (ValueError, OSError), match=rf"model\.safetensors: {name}: expected"
            ):
                moefuse.Layer.from_pretrained(tmp_path, layer=1)


@pytest.mark.parametrize(
    ("dialect", "word"),
    [
        *[("gptq", word) for word in ("qweight", "qzeros", "scales")],
        *[("zero-points", word) for word in ("weight_packed", "weight_zero_point")],
        ("nvfp4", "weight_global_scale"),
        ("nvfp4-beside-mxfp8", "weight_scale_2"),
    ],
)
def test_a_missing_tensor_is_named(published, tmp_path, dialect, word):
    stored = copied(published, dialect, tmp_path)
    del stored[name := f"{BLOCK}experts.3.up_proj.{word}"]
    rewrite(tmp_path, stored)
    with pytest.raises(OSError, match=f"the tensor {name} is missing"):
        moefuse.Layer.from_pretrained(tmp_path, layer=1)


@pytest.mark.parametrize(
    ("dialect", "name", "change", "message"),
    [
        ("gptq", "experts.1.down_proj.g_idx", lambda t: t.flip(0), "desc_act"),
        ("gptq", "experts.1.down_proj.bias", lambda t: t + 1, "expected zeros"),
        ("gptq-dynamic", "shared_expert.up_proj.qzeros", lambda t: t + 1, "to be 128"),
        ("awq", "shared_expert.down_proj.scales", lambda t: t[:2], "blocks of 1 x 32"),
        ("zero-points", "experts.0.up_proj.weight_shape", lambda t: t.flip(0), "values 64, 128"),
        ("nvfp4", "experts.0.up_proj.pre_quant_scale", lambda _: torch.ones(128), "no use"),
        ("gptq", "shared_expert.up_proj.weight_scale", lambda _: torch.ones(1), "no use"),
        ("gptq", "experts.novices", lambda _: torch.ones(1, 128), "no use"),
    ],
)
def test_what_cannot_be_right_is_refused(published, tmp_path, dialect, name, change, message):
    stored = copied(published, dialect, tmp_path)
    rewrite(tmp_path, stored | {BLOCK + name: change(stored.get(BLOCK + name))})
    with pytest.raises((ValueError, OSError), match=f"{name}.*{message}"):
        moefuse.Layer.from_pretrained(tmp_path, layer=1)


def auto_round(**options):
    return method("auto-round", **{"packing_format": "auto_round:auto_gptq", "bits": 4} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (gptq_config(desc_act=True), "desc_act: expected false"),
        (gptq_config(bits=3), "bits: expected 4 or 8, got 3"),
        (gptq_config(bits=8), "sym: expected true with 8 bits"),
        (gptq_config(group_size=48), "group_size: expected 32, 64, 128 or -1, got 48"),
        (gptq_config(checkpoint_format="marlin"), 'checkpoint_format: .* got "marlin"'),
        (gptq_config(is_marlin_format=True), "is_marlin_format: expected false"),
        (gptq_config(pack_dtype="int16"), 'pack_dtype: expected int32, got "int16"'),
        (gptq_config(rotation="hadamard"), 'rotation: .* got "hadamard"'),
        (gptq_config(dynamic={r"+:.*layers\.1\.mlp.*": {"bits": 2}}), "dynamic.*bits: .* got 2"),
        (gptq_config(dynamic={r"+:.*layers\.[01]\.mlp.*": {"bits": 2}}), "bits: .* got 2"),
        (method("awq", version="gemv"), 'version: expected gemm, got "gemv"'),
        (method("awq", bits=8), "bits: expected 4, got 8"),
        (auto_round(packing_format="mlx"), 'packing_format: .* got "mlx"'),
        (auto_round(data_type="mx_int"), 'data_type: expected int, got "mx_int"'),
        (auto_round(rotation_config={"block_size": 32}), "rotation_config: expected none"),
        (method("modelopt", quant_algo="NVFP4_AWQ"), 'pre_quant_scale, got "NVFP4_AWQ"'),
        (method("modelopt", quant_algo="NVFP4", pre_quant_scale=True), "pre_quant_scale: expected"),
        (method("modelopt", quant_algo="NVFP4", group_size=32), "group_size: expected 16, got 32"),
        (mixed(experts="W4A8_AWQ"), 'experts.quant_algo: .* got "W4A8_AWQ"'),
        (compressed("pack-quantized", num_bits=3), "num_bits: expected 4 or 8, got 3"),
        (compressed("pack-quantized", num_bits=8, symmetric=False), "symmetric: expected true"),
        (compressed("pack-quantized", group_size=16), "group_size: .* got 16"),
        (compressed("marlin-24"), 'format: .* got "marlin-24"'),
        (method("bitsandbytes"), 'quant_method: .* got "bitsandbytes"'),
        ({"hidden_size": 144}, "hidden_size: expected a multiple of 32, got 144"),
    ],
)
def test_the_config_alone_is_refused(published, tmp_path, options, message):
    config = json.loads((published("gptq")[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | options))
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        moefuse.Layer.from_pretrained(tmp_path, layer=1)


@pytest.mark.parametrize(
    "options",
    [
        gptq_config(desc_act=True, static_groups=True),
        gptq_config(sym=True),
        gptq_config(dynamic={r"+:.*layers\.0\.mlp.*": {"bits": 2}, "+:.*q_proj": {"bits": 3}}),
        auto_round(group_size=32, extra_config={BLOCK + "gate": {"bits": 16, "data_type": "fp"}}),
    ],
)
def test_what_leaves_the_layer_as_it_is_loads(published, tmp_path, options):
    rewrite(tmp_path, copied(published, "gptq", tmp_path), **options)
    assert_loads(tmp_path, published("gptq")[1], torch.float32)


def test_modelopts_own_file_is_read(published, tmp_path):
    copied(published, "nvfp4-beside-mxfp8", tmp_path)
    edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    file = tmp_path / "hf_quant_config.json"
    file.write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    assert_loads(tmp_path, published("nvfp4-beside-mxfp8")[1], torch.float32)
    file.write_text('{"quantization": {"quant_algo": "W4A16_AWQ"}}')
    with pytest.raises(ValueError, match=r'hf_quant_config\.json: .*got "W4A16_AWQ"'):
        moefuse.Layer.from_pretrained(tmp_path)


def test_a_bank_has_one_format(published, tmp_path):
    stored = copied(published, "gptq-dynamic", tmp_path)
    name = f"{BLOCK}experts.5.down_proj.weight"
    rewrite(tmp_path, stored | gptq(8, WHOLE, symmetric=True)(name, (128, 64))[0])
    with pytest.raises(ValueError, match=r"5\.down_proj\.qweight: .* int4, like .*, got int8"):
        moefuse.Layer.from_pretrained(tmp_path, layer=1)


def test_only_some_matrices_may_have_zero_points(tmp_path):
    def quantise(name, shape):
        return gptq(symmetric="experts.4.down" not in name)(name, shape)

    reference = publish_as(tmp_path, "qwen3_moe", gptq_config(), quantise, None)
    assert_loads(tmp_path, reference, torch.float32)


def test_a_quantised_router_is_decoded(published, tmp_path):
    stored, reference = copied(published, "zero-points", tmp_path), build("qwen2_moe")
    reference.load_state_dict(published("zero-points")[1].state_dict())
    for module in ("gate", "shared_expert_gate"):
        name = f"{BLOCK}{module}.weight"
        parts, values = pack_quantized(symmetric=False)(name, stored.pop(name).shape)
        # Or else the softmax saturates.
        parts[name + "_scale"] /= 8
        getattr(last_block(reference)[0], module).weight.data = values / 8
        stored |= parts
    rewrite(tmp_path, stored)
    assert_loads(tmp_path, reference, torch.float32)


@pytest.mark.parametrize(
    ("family", "width", "options", "quantise"),
    [
        ("minimax_m3_vl", 44, ASYMMETRIC, pack_quantized(symmetric=False)),
        ("olmoe", 42, compressed("pack-quantized", num_bits=8), pack_quantized(8, WHOLE)),
        ("olmoe", 48, NVFP4, nvfp4(modelopt=True)),
        ("olmoe", 40, AWQ, awq),
    ],
)
def test_quantised_experts_are_padded(tmp_path, family, width, options, quantise):
    reference = publish_as(tmp_path, family, options, quantise, None, intermediate_size=width)
    assert_loads(tmp_path, reference, torch.float32)
    assert f"width is padded from {width} to" in run("explain", tmp_path)


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe", "llama4_text", "mixtral"])
def test_unquantised_experts_are_padded(tmp_path, family):
    model = build(family, intermediate_size=37)
    model.save_pretrained(tmp_path)
    assert_loads(tmp_path, copy_of(model), torch.float32)


@pytest.mark.parametrize(
    ("dialect", "words"),
    [
        ("autofp8", "FP8 with static scales, which are not used here"),
        ("nvfp4-beside-mxfp8", "differs: it rounds them to FP4 with static scales"),
        ("nvfp4-beside-mxfp8", "shared expert differs: it rounds them to FP8, with a power of two"),
        ("minimax-m2", "FP8, with a scale for each 128 values"),
        ("w8a8", "INT8 with static scales"),
    ],
)
def test_explain_says_where_the_recipe_differs(published, dialect, words):
    output = run("explain", published(dialect)[0], "--device=cpu")
    assert "Here x and h are not quantised" in output
    assert words in output


def test_explain_finds_no_difference_in_a_symmetric_w4a16_file(published):
    output = run("explain", published("gptq-dynamic")[0], "--device=cpu")
    assert "recipe" not in output
    assert "zero_point" not in output
