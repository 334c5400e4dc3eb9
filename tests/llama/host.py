"""Runs llama.cpp's own programs. Run this file to record their graphs and counts again."""

import csv
import os
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from random_gguf import Model, write

PROGRAMS = Path(os.environ["MOEFUSE_LLAMA_PROGRAMS"])
PLUGIN = os.environ["MOEFUSE_LLAMA_PLUGIN"]
# conda-forge's build has the older API.
IS_PACKAGED = (PROGRAMS.parent / "conda-meta").exists()
GRAPHS = Path(__file__).with_name("graphs")
TABLE = Path(__file__).parents[1] / "python/fusion_counts.csv"
PREFIX = "llama.cpp/"

# In formats that they are published in. dots1 has sigmoid scores, a selection bias and groups.
# Gemma-4 has GELU and a factor for each expert, and Nemotron a squared ReLU with no gate.
FAMILIES = {
    "qwen3moe": Model("qwen3moe", gate_up="Q4_K", down="Q6_K"),
    "gpt-oss": Model("gpt-oss", gate_up="MXFP4", down="MXFP4"),
    "dots1": Model("dots1", gate_up="Q8_0", down="Q8_0"),
    "gemma4": Model("gemma4", gate_up="Q4_K", down="Q8_0"),
    "nemotron": Model("nemotron_h_moe", gate_up="Q8_0", down="Q8_0"),
}
MODES = {"decode": 1, "prefill": 40}


def run(program, *arguments, plugin=True, **variables):
    if plugin:
        variables = {"GGML_BACKEND_PATH": PLUGIN, "MOEFUSE_LLAMA_COUNTS": "1"} | variables
    result = subprocess.run(
        [PROGRAMS / program, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def counts(result):
    """(fused, declined, ran) for each pattern that was met."""
    lines = re.findall(r"moefuse: (\w+): fused (\d+), declined (\d+), ran (\d+)", result.stderr)
    found = {pattern: tuple(map(int, times)) for pattern, *times in lines}
    return {pattern: times for pattern, times in found.items() if any(times)}


def told(result):
    """The lines that say which layers run."""
    return re.findall(r"moefuse: (runs .*)", result.stderr)


def logits(model_file, tokens, *arguments, plugin=True, override="exps=moefuse", **variables):
    """Each token's logits, and the finished program. Attention stays in FP32."""
    prompt = "".join(f"{token * 89 % 256:02x}" for token in range(tokens))
    output = model_file.with_suffix(".logits")
    if IS_PACKAGED:
        # It would reuse its warm-up's graph, which runs every expert, for batches of that size.
        variables["LLAMA_GRAPH_REUSE_DISABLE"] = "1"
    result = run(
        "llama-results",
        *("--model", model_file, "--output", output, "--prompt", prompt),
        *("-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-fit", "off"),
        *(("-ot", override) if plugin else ()),
        *arguments,
        plugin=plugin,
        **variables,
    )
    values = next(t.data for t in gguf.GGUFReader(output).tensors if t.name == "logits")
    return np.array(values).reshape(tokens, -1), result


def record(family, mode, folder):
    """The table's rows for one run, and the text of the graphs that it planned."""
    model_file, graphs = folder / "model.gguf", folder / f"{family}-{mode}.jsonl"
    write(FAMILIES[family], model_file, PROGRAMS)
    _, result = logits(model_file, MODES[mode], MOEFUSE_LLAMA_RECORD=str(graphs))
    rows = [
        [PREFIX + family, mode, pattern, str(fused), str(declined)]
        for pattern, (fused, declined, _) in sorted(counts(result).items())
    ]
    return rows, graphs.read_text()


def recorded():
    with TABLE.open(newline="") as file:
        return list(csv.reader(file))


if __name__ == "__main__":
    table = [row for row in recorded() if not row[0].startswith(PREFIX)]
    with tempfile.TemporaryDirectory() as folder:
        for family in FAMILIES:
            for mode in MODES:
                rows, graphs = record(family, mode, Path(folder))
                (GRAPHS / f"{family}-{mode}.jsonl").write_text(graphs)
                table += rows
    with TABLE.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(table)
