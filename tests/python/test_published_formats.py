"""Quantised checkpoints, written here under the names and packing that each was published with.

Transformers' block in float32, with the values that the codes stand for, is the reference.
"""

import json
import os
import re
import subprocess
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import moefuse
from float64 import worst_error
from small_layer import needs_gpu
from small_models import VISION, WIDTH, build, last_block, probe_inputs
from test_families import assert_loads

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E8M0 = torch.float8_e8m0fnu


def spread(scales, shape, block):
    whole = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return whole[..., : shape[-2], : shape[-1]]


def scales_for(shape, block, dtype):
    blocks = [-(-size // side) for size, side in zip(shape[-2:], block, strict=True)]
    powers = 2.0 ** torch.randint(-5, -2, (*shape[:-2], *blocks))
    return (powers if dtype == E8M0 else powers * (1 + torch.rand_like(powers))).to(dtype)


def fp8(scale_name, block, dtype=torch.float32, stored_as=None):
    """Each format maps a matrix's name and shape to its stored tensors and its values."""

    def quantise(name, shape):
        codes = (2 * torch.randn(shape)).to(torch.float8_e4m3fn)
        scales = scales_for(shape, block, dtype)
        stored = {name: codes, name.replace("weight", scale_name): scales.view(stored_as or dtype)}
        return stored, codes.float() * spread(scales, shape, block)

    return quantise


def mxfp4(codes_name, scale_name, codes_dtype, scale_dtype):
    def quantise(name, shape):
        codes, scales = torch.randint(16, shape), scales_for(shape, (1, 32), E8M0)
        packed = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        stored = {codes_name: packed.view(codes_dtype), scale_name: scales.view(scale_dtype)}
        stored = {name.replace("weight", key): tensor for key, tensor in stored.items()}
        return stored, E2M1[codes] * spread(scales, shape, (1, 32))

    return quantise


def int4(name, shape):
    codes, scales = torch.randint(16, shape), scales_for(shape, (1, 32), torch.bfloat16)
    words = (codes.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
    stored = {
        f"{name}_packed": words,
        f"{name}_scale": scales,
        f"{name}_shape": torch.tensor(shape),
    }
    return stored, (codes - 8) * spread(scales, shape, (1, 32))


def fp8_config(block, method="fp8"):
    options = {"quant_method": method, "activation_scheme": "dynamic", "weight_block_size": block}
    return {"quantization_config": options}


def compressed(format, **weights):
    options = {"format": format, "config_groups": {"group_0": {"weights": weights}}}
    return {"quantization_config": {"quant_method": "compressed-tensors", **options}}


V4_EXPERTS = mxfp4("weight", "scale", torch.int8, E8M0)
BLOCKS = fp8("weight_scale_inv", (128, 128))
MXFP8 = fp8("weight_scale_inv", (1, 32), E8M0, torch.uint8)
CHANNELS = fp8("weight_scale", (1, 1 << 10), torch.bfloat16)
# The family, what config.json gains, and the formats of routed and of shared experts.
FORMATS = {
    "fp8": ("deepseek_v3", fp8_config([128, 128]), BLOCKS, BLOCKS),
    "fp8-stacked-apart": ("step3p7", fp8_config([128, 128]), BLOCKS, None),
    "mxfp8": ("minimax_m3_vl", fp8_config([1, 32], "mxfp8"), MXFP8, MXFP8),
    "fp8-channels": (
        "qwen2_moe",
        compressed("float-quantized", strategy="channel"),
        CHANNELS,
        CHANNELS,
    ),
    "deepseek-v4": (
        "deepseek_v4",
        fp8_config([128, 128]) | {"expert_dtype": "fp4"},
        V4_EXPERTS,
        fp8("scale", (128, 128), E8M0),
    ),
    "fp8-32x32": (
        "deepseek_v4",
        fp8_config([32, 32]) | {"expert_dtype": "fp4"},
        V4_EXPERTS,
        fp8("scale", (32, 32), E8M0),
    ),
    "int4": ("kimi_k25", compressed("pack-quantized", num_bits=4, group_size=32), int4, None),
    "mxfp4-packed": (
        "kimi_linear",
        compressed("mxfp4-pack-quantized", num_bits=4, group_size=32),
        mxfp4("weight_packed", "weight_scale", torch.uint8, torch.uint8),
        None,
    ),
}


def rewrite(folder, tensors, **options):
    save_file({k: t.contiguous() for k, t in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | options))


def read(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def reference_in(folder, family):
    auto = AutoModelForImageTextToText if family in VISION else AutoModelForCausalLM
    return copy_of(auto.from_pretrained(folder, experts_implementation="eager"))


def copy_of(model):
    """Transformers may map the file, which the tests go on to overwrite."""
    model.load_state_dict({k: t.clone() for k, t in model.state_dict().items()}, assign=True)
    return model


def publish(tmp_path, format):
    return publish_as(tmp_path, *FORMATS[format])


def publish_as(tmp_path, family, options, routed, shared, **sizes):
    """Writes a checkpoint, and returns a float32 model of the same values."""
    build(family, **sizes).save_pretrained(tmp_path)
    values = read(tmp_path)
    stored = dict(values)
    for name, tensor in list(values.items()):
        is_routed = re.search(r"\.experts\.\d|\.moe\.\w+_proj", name)
        quantise = (
            routed if is_routed else shared if re.search(r"\.shared_experts?\.", name) else None
        )
        if quantise:
            del stored[name]
            parts, values[name] = quantise(name, tensor.shape)
            stored |= parts
    assert len(stored) > len(values)
    rewrite(tmp_path, values)
    reference = reference_in(tmp_path, family)
    rewrite(tmp_path, stored, **options)
    return reference


@pytest.mark.parametrize("format", FORMATS)
def test_format(tmp_path, format):
    assert_loads(tmp_path, publish(tmp_path, format), torch.float32)


@needs_gpu
@pytest.mark.parametrize("format", [*FORMATS, "bfloat16", "float16"])
def test_format_passes_the_check_on_cuda(tmp_path, format):
    if format in FORMATS:
        publish(tmp_path, format)
        # Published checkpoints keep in BF16 what they do not quantise.
        stored = read(tmp_path)
        for name, tensor in stored.items():
            if name.endswith("_proj.weight") and tensor.dtype == torch.float32:
                stored[name] = tensor.bfloat16()
        save_file(stored, tmp_path / "model.safetensors")
    else:
        build("gpt_oss", getattr(torch, format)).save_pretrained(tmp_path)
    command = [os.environ.get("MOEFUSE_COMMAND", "moefuse"), "check", tmp_path, "--layer=1"]
    options = ["--device=cuda", "--tokens=1,7,64,513,4096"]
    result = subprocess.run(command + options, capture_output=True, text=True, timeout=600)
    assert result.stdout.endswith("\npassed\n"), result.stdout + result.stderr


def test_gpt_oss_mxfp4_against_transformers_own_decoder(tmp_path):
    model = build("gpt_oss", intermediate_size=96)
    model.save_pretrained(tmp_path)
    stored = read(tmp_path)
    for name, tensor in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, columns, rows = stored.pop(name).shape
            blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(122, 126, blocks.shape[:-1], dtype=torch.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    rewrite(tmp_path, stored, quantization_config={"quant_method": "mxfp4"})
    assert_loads(tmp_path, model, torch.float32)


def test_deepseek_v41_has_a_second_bias_for_image_tokens(tmp_path):
    """Transformers lacks this family, whose block is V4's with one bias or the other."""
    model = build("deepseek_v4")
    model.save_pretrained(tmp_path)
    stored = {name.removeprefix("model."): tensor for name, tensor in read(tmp_path).items()}
    biases = [stored["layers.1.ffn.gate.bias"], torch.randn(16)]
    rewrite(tmp_path, stored | {"layers.1.ffn.gate.bias_vl": biases[1]}, model_type="deepseek_v41")
    layer, block = moefuse.Layer.from_pretrained(tmp_path, layer=1), last_block(model)[0]
    x = probe_inputs()[0]
    for row, bias in enumerate(biases):
        block.gate.e_score_correction_bias.copy_(bias)
        actual = layer(x, bias_rows=torch.full(x.shape[:2], row))
        assert worst_error(actual, block(x).double()) < 1e-4


def test_kimi_k3_has_situ_experts_of_a_latent_width(tmp_path):
    """Transformers lacks this family. Its router is Kimi-Linear's; the experts are spelt out."""
    model, latent = build("kimi_linear"), 96
    config = json.loads(model.config.to_json_string(use_diff=False))
    config |= {"hidden_act": "situ", "routed_expert_hidden_size": latent}
    config |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    config |= compressed("mxfp4-pack-quantized", num_bits=4, group_size=32)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}))

    router = last_block(model)[0].gate
    stored = {f"gate.{name}": tensor for name, tensor in router.state_dict().items()}
    for name in ("down_proj", "norm", "up_proj"):
        stored[f"routed_expert_{name}.weight"] = torch.ones(1)
    stored["shared_experts.up_proj.weight"] = torch.ones(1)
    quantise = mxfp4("weight_packed", "weight_scale", torch.uint8, torch.uint8)
    shapes = {"w1": (WIDTH, latent), "w3": (WIDTH, latent), "w2": (latent, WIDTH)}
    matrices = {name: torch.empty(12, *shape).double() for name, shape in shapes.items()}
    for (name, shape), expert in product(shapes.items(), range(12)):
        parts, matrices[name][expert] = quantise(f"experts.{expert}.{name}.weight", shape)
        stored |= parts
    block = "language_model.model.layers.1.block_sparse_moe"
    rewrite(tmp_path, {f"{block}.{k}": t for k, t in stored.items()}, model_type="kimi_k3")

    hidden = probe_inputs()[0][0]
    x = 5 * torch.randn(len(hidden), latent)
    _, weights, ids = router(hidden)
    gate, up = (matrices[name][ids] @ x.double()[:, None, :, None] for name in ("w1", "w3"))
    h = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
    expected = ((matrices["w2"][ids] @ h)[..., 0] * weights[..., None]).sum(1)
    actual = moefuse.Layer.from_pretrained(tmp_path)(x, router_input=hidden)
    assert worst_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (fp8_config([128, 128]) | {"expert_dtype": "int4"}, 'expert_dtype: .* got "int4"'),
        ({"hidden_act": "gelu"}, 'hidden_act: expected silu, swish or situ, got "gelu"'),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, options, message):
    build("kimi_linear").save_pretrained(tmp_path)
    rewrite(tmp_path, read(tmp_path), **options)
    with pytest.raises(ValueError, match=message):
        moefuse.Layer.from_pretrained(tmp_path)
