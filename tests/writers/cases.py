"""The checkpoints that the real writers make. They are kept until their case or script changes."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from small_models import MODELS, build

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("WRITERS_CACHE", "build-writers")).absolute()
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WIDTH_KEYS = ["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"]


def preset(name, **weights):
    return {"groups": [{"preset": name} | weights]}


MIXED = {
    "groups": [
        {"preset": "NVFP4A16", "target": r"re:.*\.experts\..*proj$"},
        {"preset": "FP8_DYNAMIC", "target": r"re:.*shared_expert.*proj$"},
    ]
}
MIXED_GROUPS = {
    "groups": [
        {"preset": "W4A16", "target": r"re:.*(gate|up)_proj$"},
        {"preset": "W4A16_ASYM", "target": r"re:.*down_proj$", "group_size": 32},
    ]
}
ROW = {"strategy": "channel", "group_size": None}
AWQ = {"zero_point": True, "w_bit": 4, "version": "GEMM"}
# llm-compressor finds no experts to quantise in LongCat.
FAMILIES = [name for name in MODELS if ":" not in name and name != "longcat_flash"]

# By writer and name: the model, its experts' width, and the recipe.
CASES = {
    "llm_compressor": {
        **{
            name.lower(): (family, 256, preset(name))
            for name, family in {
                "FP8": "mixtral",
                "FP8_DYNAMIC": "llama4_text",
                "FP8_BLOCK": "glm4_moe",
                "MXFP8": "qwen3_moe",
                "MXFP4A16": "gpt_oss",
                "NVFP4": "qwen3_moe",
                "NVFP4A16": "gemma4_text",
                "W4A16_ASYM": "qwen2_moe",
                "W4AFP8": "olmoe",
                "W4A8": "olmoe",
                "W8A16": "deepseek_v3",
                "W8A8": "granitemoe",
            }.items()
        },
        **{f"w4a16-{family}": (family, 128, preset("W4A16")) for family in FAMILIES},
        "groups-of-32": ("qwen3_moe", 96, preset("W4A16_ASYM", group_size=32)),
        "groups-of-64": ("qwen3_moe", 192, preset("W4A16", group_size=64)),
        "rows-of-72": ("gpt_oss", 72, preset("W4A16_ASYM", **ROW)),
        "rows-of-44": ("qwen3_moe", 44, preset("W4A16", **ROW)),
        "int8-rows-of-42": ("gpt_oss", 42, preset("W8A16", **ROW)),
        "nvfp4-of-48": ("nemotron_h", 48, preset("NVFP4A16")),
        "mixed-precision": ("qwen2_moe", 128, MIXED),
        "mixed-groups": ("mixtral", 128, MIXED_GROUPS),
        "layer-left-out": ("qwen3_moe", 128, preset("W4A16") | {"ignore": [r"re:.*layers\.1\..*"]}),
        "gate-too": ("qwen2_moe", 128, preset("W8A8") | {"routers": True}),
        "stacked": ("qwen3_vl_moe", 128, preset("NVFP4A16") | {"stacked": True}),
        "model-free": ("mixtral", 256, {"model_free": "FP8_BLOCK"}),
        "3-bit": ("qwen3_moe", 128, preset("W3A16")),
        "rotated": ("qwen3_moe", 128, preset("W4A16") | {"rotate": True}),
        **{f"granite-{n.lower()}": (GRANITE, 0, preset(n)) for n in ("FP8", "W4A16", "NVFP4")},
    },
    "model_optimizer": {
        "nvfp4": ("qwen3_moe", 256, {"preset": "NVFP4_DEFAULT_CFG"}),
        "nvfp4-deepseek": ("deepseek_v3", 64, {"preset": "NVFP4_EXPERTS_ONLY_CFG"}),
        "nvfp4-gemma": ("gemma4_text", 176, {"preset": "NVFP4_EXPERTS_ONLY_CFG"}),
        "nvfp4-nemotron": ("nemotron_h", 96, {"preset": "NVFP4_DEFAULT_CFG"}),
        "nvfp4-llama4": ("llama4_text", 96, {"preset": "NVFP4_DEFAULT_CFG"}),
        "w4a16-nvfp4": ("mixtral", 128, {"preset": "W4A16_NVFP4_CFG"}),
        "fp8": ("mixtral", 256, {"preset": "FP8_DEFAULT_CFG"}),
        "fp8-gpt-oss": ("gpt_oss", 96, {"preset": "FP8_DEFAULT_CFG"}),
        "fp8-llama4": ("llama4_text", 96, {"preset": "FP8_DEFAULT_CFG"}),
        "fp8-rows": ("qwen2_moe", 256, {"preset": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
        "fp8-blocks": ("qwen3_moe", 256, {"preset": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}),
        "mxfp8": ("glm4_moe", 128, {"preset": "MXFP8_DEFAULT_CFG"}),
        "int8": ("qwen3_moe", 128, {"preset": "INT8_WEIGHT_ONLY_CFG"}),
        "mixed-precision": (
            "deepseek_v3",
            128,
            {"preset": "NVFP4_DEFAULT_CFG", "except": {"*shared_experts": "MXFP8_DEFAULT_CFG"}},
        ),
        "awq": ("qwen2_moe", 128, {"preset": "INT4_AWQ_CFG"}),
    },
    "auto_awq": {
        "mixtral": ("mixtral", 256, AWQ | {"q_group_size": 128}),
        "qwen3": ("qwen3_moe", 64, AWQ | {"q_group_size": 64}),
    },
    "intel_auto_round": {
        "default": ("qwen3_moe", 256, {"format": "auto_round"}),
        "zero-points": ("mixtral", 128, {"format": "auto_round", "sym": False, "group_size": 32}),
        "gptq": ("qwen2_moe", 256, {"format": "auto_gptq"}),
        "gptq-zero-points": ("olmoe", 192, {"format": "auto_gptq", "sym": False, "group_size": 64}),
        "gptq-rows": ("deepseek_v3", 160, {"format": "auto_gptq", "group_size": -1}),
        "gptq-8-bit": ("glm4_moe", 128, {"format": "auto_gptq", "scheme": "W8A16"}),
        "gptqmodel": ("qwen3_moe", 128, {"format": "auto_round:gptqmodel", "sym": False}),
        "awq": ("qwen3_moe", 256, {"format": "auto_awq", "sym": False}),
        "gpt-oss": ("gpt_oss", 128, {"format": "auto_round"}),
        "2-bit": ("qwen3_moe", 128, {"format": "auto_round", "scheme": "W2A16"}),
    },
}

# The cases that must be refused from their configs, with what the error says.
REFUSALS = {
    ("llm_compressor", "3-bit"): "weights.num_bits: expected 4 or 8, got 3",
    ("llm_compressor", "rotated"): 'transform_config.*location: .* got "input"',
    ("model_optimizer", "awq"): 'quant_algo: .*pre_quant_scale, got "W4A16_AWQ"',
    ("intel_auto_round", "2-bit"): "bits: expected 4 or 8, got 2",
}


def model_of(writer, name):
    """The model that the case's writer is given, up to layer 1."""
    family, width, _ = CASES[writer][name]
    if family == GRANITE:
        return transformers.AutoModelForCausalLM.from_pretrained(
            GRANITE, num_hidden_layers=2, experts_implementation="eager"
        )
    options = {key: width for key in WIDTH_KEYS if key in MODELS[family]}
    options |= {key: 128 for key in MODELS[family] if re.fullmatch(".*share.*(size|dim)", key)}
    dtype = torch.float16 if writer == "auto_awq" else torch.bfloat16
    if (writer, family) == ("auto_awq", "qwen3_moe"):
        # AutoAWQ quantises this family's router too, and packs its rows by 32. Every expert must
        # meet a sample.
        options |= {"num_experts": 32, "num_experts_per_tok": 16}
    return build(family, dtype, **options | {"intermediate_size": width})


def prepare(writer, name):
    """The case's folder, and whether its checkpoint is still to be written."""
    folder = CACHE / "checkpoints" / writer / name
    family, width, recipe = CASES[writer][name]
    model = GRANITE if family == GRANITE else str(folder / "model")
    case = {"model": model, "recipe": recipe, "of": [family, width]}
    case = json.dumps(case | ({"refusal": True} if (writer, name) in REFUSALS else {}))
    done = folder / "decoded.safetensors"
    changed = max((HERE / f"{script}.py").stat().st_mtime for script in (writer, "writer"))
    is_new = done.exists() and done.stat().st_mtime > changed
    if is_new and (folder / "case.json").read_text() == case:
        return folder, False
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if family != GRANITE:
        model_of(writer, name).save_pretrained(model)
    (folder / "case.json").write_text(case)
    return folder, True


@functools.cache
def write_all(writer):
    """The writer's output, for when a checkpoint is missing."""
    folders = [folder for folder, due in (prepare(writer, n) for n in CASES[writer]) if due]
    if not folders:
        return ""
    path = {"PYTHONPATH": str(CACHE / "awq")} if writer == "auto_awq" else {}
    command = [sys.executable, HERE / f"{writer}.py", *folders]
    return subprocess.run(command, env=os.environ | path, capture_output=True, text=True).stderr


def folder_of(writer, name):
    log = write_all(writer)
    folder = CACHE / "checkpoints" / writer / name
    assert (folder / "decoded.safetensors").exists(), log
    return folder
