"""Checkpoints from the real writers load, and give float64's result on the writer's own weights."""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file

import moefuse
from cases import CASES, GRANITE, REFUSALS, folder_of, model_of
from float64 import worst_error
from small_layer import needs_gpu
from small_models import block_output, last_block

LOADING = [(w, name) for w in CASES for name in CASES[w] if (w, name) not in REFUSALS]
TRAINED = [(w, name) for w, name in LOADING if CASES[w][name][0] == GRANITE]
# With inputs in float32 the CPU rounds nothing to 16 bits, so one wrong code shows.
BOUNDS = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
SYNONYMS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def place_of(name, block, parent):
    """The view of the block's parameters that the writer's module stands for, if there is one."""
    *path, last = re.sub(r"^.*?(layers|blocks)\.1\.", "", name).split(".")
    last = SYNONYMS.get(last, last)
    if path and path[-1].isdigit():
        stack = block.experts.down_proj if last == "down_proj" else None
        if stack is None:
            stack = getattr(block.experts, "gate_up_proj", getattr(block.experts, "up_proj", None))
        matrix = stack[int(path[-1])]
        return half_of(matrix.T if is_transposed(block) else matrix, last, block.experts)
    if path[-1] == "experts":
        return getattr(block.experts, last)
    if "share" in path[-1]:
        names = ("shared_experts", "shared_expert", "shared_mlp")
        shared = next(getattr(m, n) for m in (block, parent) for n in names if hasattr(m, n))
        if hasattr(shared, last):
            return getattr(shared, last).weight
        return half_of(shared.gate_up_proj.weight, last, shared)
    return getattr(block, last).weight if last.endswith("gate") else None


def is_transposed(block):
    return type(block.experts).__name__.startswith(("Llama4", "GptOss"))


def half_of(matrix, name, owner):
    if name == "down_proj" or not hasattr(owner, "gate_up_proj"):
        return matrix
    index = ["gate_proj", "up_proj"].index(name)
    return matrix.chunk(2)[index] if getattr(owner, "is_concatenated", True) else matrix[index::2]


@torch.no_grad()
def decoded_block(writer, name, folder):
    """Layer 1's block in float64, and the module that holds it."""
    block, parent = last_block(model_of(writer, name).double())
    replaced = 0
    for module, weights in load_file(folder / "decoded.safetensors").items():
        place = place_of(module, block, parent)
        if place is None:
            continue
        # AutoAWQ rescales rows and columns. The rest only round.
        assert writer == "auto_awq" or (weights - place).norm() < 0.2 * place.norm(), module
        place.copy_(weights)
        replaced += 1
    assert (replaced == 0) == (name == "layer-left-out")
    # auto-round stores them in float16.
    for file in (folder / "checkpoint").glob("*.safetensors"):
        for key, bias in load_file(file).items():
            if found := re.search(r"layers\.1\.mlp\.experts\.(\d+)\.(\w+)\.bias", key):
                both = "down_proj_bias" if found[2] == "down_proj" else "gate_up_proj_bias"
                row = getattr(block.experts, both)[int(found[1])]
                half_of(row, found[2], block.experts).copy_(bias)
    return block, parent


@pytest.mark.parametrize(("writer", "name"), LOADING)
@torch.no_grad()
def test_the_layer_has_the_writers_weights(writer, name):
    folder = folder_of(writer, name)
    block, parent = decoded_block(writer, name, folder)
    layer = moefuse.Layer.from_pretrained(folder / "checkpoint", layer=1)
    hidden = json.loads((folder / "checkpoint/config.json").read_text())
    hidden = hidden.get("text_config", hidden)["hidden_size"]
    generator = torch.Generator().manual_seed(1)
    for dtype, bound in BOUNDS.items():
        x = torch.randn(2, 24, hidden, generator=generator).to(dtype)
        expected = block_output(block, x.double(), torch.zeros(x.shape[:2], dtype=torch.long))
        if hasattr(parent, "shared_mlp"):
            expected = expected + parent.shared_mlp(x.double())
        extras = {}
        if hasattr(block, "self_attn"):
            extras["router_input"] = torch.nn.functional.rms_norm(x.float(), [hidden], eps=1e-6)
        error = worst_error(layer(x, **extras), expected)
        print(f"{writer} {name} {dtype}: {error:.1e}")
        assert error < bound


@pytest.mark.parametrize(("writer", "name"), REFUSALS)
def test_a_refusal_needs_only_the_config(tmp_path, writer, name):
    shutil.copy(folder_of(writer, name) / "checkpoint/config.json", tmp_path)
    with pytest.raises(ValueError, match=REFUSALS[writer, name]):
        moefuse.Layer.from_pretrained(tmp_path, layer=1)


@pytest.mark.parametrize("name", ["nvfp4", "fp8", "int8", "mixed-precision"])
def test_modelopts_own_file_is_enough(tmp_path, name):
    """As in its older exports."""
    folder = folder_of("model_optimizer", name) / "checkpoint"
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    x = torch.randn(8, config["hidden_size"])
    old, new = (moefuse.Layer.from_pretrained(path, layer=1) for path in (tmp_path, folder))
    assert torch.equal(old(x), new(x))


def run_check(writer, name, *options):
    command = [os.environ.get("MOEFUSE_COMMAND", "moefuse"), "check", *options]
    folder = folder_of(writer, name) / "checkpoint"
    result = subprocess.run([*command, folder], capture_output=True, text=True, timeout=600)
    print(result.stdout)
    assert result.stdout.endswith("\npassed\n"), result.stderr


@pytest.mark.parametrize(("writer", "name"), TRAINED)
def test_every_layer_of_the_trained_model_passes_the_check(writer, name):
    config = json.loads((folder_of(writer, name) / "checkpoint/config.json").read_text())
    for layer in range(config["num_hidden_layers"]):
        run_check(writer, name, f"--layer={layer}", "--device=cpu", "--tokens=1,7,64")


@needs_gpu
@pytest.mark.parametrize(("writer", "name"), LOADING)
def test_the_check_passes_on_cuda(writer, name):
    run_check(writer, name, "--layer=1", "--device=cuda", "--tokens=1,7,64,513")
