"""What the writers' scripts share. Each is run as `python SCRIPT CASE_FOLDER...`.

A case's folder has `case.json`, which names a recipe and a model. The script adds `checkpoint/`,
and `decoded.safetensors` with the quantised weights of layer 1 as the writer itself decodes them.
"""

import json
import multiprocessing
import re
import sys
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def samples(vocabulary, count=4, length=64):
    return torch.randint(3, vocabulary, (count, length), generator=torch.Generator().manual_seed(0))


def quantised_modules(folder):
    """The tensors of layer 1's modules with scales, by module and then by their last word."""
    modules = defaultdict(dict)
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            if not re.search(r"(layers|blocks)\.1\.", name):
                continue
            # ModelOpt leaves some experts stacked, as parameters with no module of their own.
            name = re.sub(r"(experts\.(gate_up|down)_proj)$", r"\1.weight", name)
            module, _, word = re.sub(r"_proj_(?=weight)", "_proj.", name).rpartition(".")
            modules[module][word] = tensor
    return {
        name: tensors
        for name, tensors in modules.items()
        if "attn" not in name and any(word in tensors for word in ("weight_scale", "scales"))
    }


def run_case(folder, write, decode):
    case = json.loads((folder / "case.json").read_text())
    write(case["model"], case["recipe"], folder / "checkpoint")
    decoded = {} if "refusal" in case else decode(folder / "checkpoint")
    decoded = {name: tensor.float().contiguous() for name, tensor in decoded.items()}
    save_file(decoded, folder / "decoded.safetensors")


def main(write, decode):
    # A process for each case, since the writers patch Transformers for good.
    for folder in map(Path, sys.argv[1:]):
        process = multiprocessing.get_context("fork").Process(
            target=run_case, args=(folder, write, decode)
        )
        process.start()
        process.join()
