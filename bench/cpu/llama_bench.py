"""Runs llama-bench with the plug-in and without it, on a model with Qwen3-30B's layers."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from random_gguf import Model, write

QWEN3_30B = Model(
    "qwen3moe", hidden=2048, inner=768, experts=128, top_k=8, heads=32, kv_heads=4, head_width=128
)
# The formats of gate and up, of down, and of the dense weights.
MIXES = {"Q4_K_M": ("Q4_K", "Q6_K", "Q4_K"), "Q8_0": ("Q8_0", "Q8_0", "Q8_0")}


def measure(programs: Path, model: Path, plugin: Path | None, threads: int) -> list[float]:
    """Tokens a second for a prompt and for generation, and the peak resident memory in MiB."""
    command = [str(programs / "llama-bench"), "-m", str(model), "-t", str(threads), "-o", "json"]
    variables = {"GGML_BACKEND_PATH": str(plugin)} if plugin else {}
    with subprocess.Popen(
        [*command, "-p", "512", "-n", "64", "-r", "1"],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"{' '.join(command)} failed")
    prompt, generation = json.loads(output)
    if plugin and "moefuse" not in prompt["backends"]:
        raise RuntimeError(f"llama-bench did not load {plugin}")
    return [prompt["avg_ts"], generation["avg_ts"], usage.ru_maxrss / 1024]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="llama.cpp's bin folder")
    parser.add_argument("plugin", type=Path)
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=list(MIXES))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()

    print("| Weights | Plug-in | pp512, tokens/s | tg64, tokens/s | Peak resident memory, MiB |")
    print("|---|---|---|---|---|")
    for mix in options.mixes:
        gate_up, down, dense = MIXES[mix]
        model = replace(QWEN3_30B, layers=options.layers, gate_up=gate_up, down=down, dense=dense)
        runs: dict[Path | None, list[list[float]]] = {None: [], options.plugin: []}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            # In a process of its own, as a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write, model, path, options.programs).result()
            for _ in range(options.rounds):
                for plugin, results in runs.items():
                    results.append(measure(options.programs, path, plugin, options.threads))
        for plugin, results in runs.items():
            medians = [f"{statistics.median(column):.0f}" for column in zip(*results, strict=True)]
            print(f"| {mix} | {'yes' if plugin else 'no'} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
