"""Runs the trained Granite in llama.cpp, with the plug-in and without it."""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from granite_gguf import Granite

MIXES = ("Q2_K", "IQ3_XXS", "Q3_K_M", "IQ4_XS", "Q8_0")
PERPLEXITY_BOUND = 1.01


@dataclass(frozen=True)
class Run:
    stdout: str
    stderr: str
    peak_mib: float


def run(plugin: Path | None, *command: object) -> Run:
    """With the plug-in, it is an error unless that runs every MoE layer."""
    variables = {"GGML_BACKEND_PATH": str(plugin)} if plugin else {}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | variables,
            stdout=stdout,
            stderr=stderr,
        ) as process:
            _, status, usage = os.wait4(process.pid, 0)
        stdout.seek(0)
        stderr.seek(0)
        result = Run(stdout.read(), stderr.read(), usage.ru_maxrss / 1024)
    if status != 0:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr[-3000:]}")
    if plugin and not re.search(r"moefuse: runs (\d+) of \1 MoE layers", result.stderr):
        raise RuntimeError(f"the plug-in did not run every layer:\n{result.stderr[-3000:]}")
    return result


def speed(programs: Path, model: Path, plugin: Path | None, threads: int) -> list[float]:
    """Tokens a second for a prompt and for generation, and the peak resident memory in MiB."""
    options = ("-m", model, "-t", threads, "-p", 512, "-n", 64, "-r", 1, "-o", "json")
    result = run(plugin, programs / "llama-bench", *options)
    prompt, generation = json.loads(result.stdout)
    return [prompt["avg_ts"], generation["avg_ts"], result.peak_mib]


def perplexity(programs: Path, model: Path, plugin: Path | None, threads: int, text: Path) -> float:
    options = ("-m", model, "-t", threads, "-f", text, "-c", 512, "-b", 512, "--chunks", 6)
    override = ("-ot", "exps=moefuse") if plugin else ()
    result = run(plugin, programs / "llama-perplexity", *options, *override)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[0])


def print_speeds(options: argparse.Namespace, models: dict[str, Path]) -> None:
    print("| Weights | pp512, tokens/s | tg64, tokens/s | Peak resident memory, MiB |")
    print("|---|---|---|---|")
    for mix, model in models.items():
        runs: dict[Path | None, list[list[float]]] = {options.plugin: [], None: []}
        for _ in range(options.rounds):
            for plugin, results in runs.items():
                results.append(speed(options.programs, model, plugin, options.threads))
        ours, stock = (map(statistics.median, zip(*each, strict=True)) for each in runs.values())
        cells = [f"{a:.0f} / {b:.0f}, {a / b:.2f}x" for a, b in zip(ours, stock, strict=True)]
        print(f"| {mix} | {' | '.join(cells)} |", flush=True)


def print_perplexities(options: argparse.Namespace, models: dict[str, Path]) -> None:
    print("| Weights | Perplexity | Change |")
    print("|---|---|---|")
    text = options.source / "CONTRIBUTING.md"
    worse = []
    for mix, model in models.items():
        ours, stock = (
            perplexity(options.programs, model, plugin, options.threads, text)
            for plugin in (options.plugin, None)
        )
        print(f"| {mix} | {ours:.3f} / {stock:.3f} | {ours / stock - 1:+.2%} |", flush=True)
        if not ours <= PERPLEXITY_BOUND * stock:
            worse.append(mix)
    if worse:
        raise SystemExit(f"the perplexity is more than 1% above stock's for {', '.join(worse)}")


TABLES = {"speed": print_speeds, "perplexity": print_perplexities}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source folder")
    parser.add_argument("programs", type=Path, help="its bin folder")
    parser.add_argument("plugin", type=Path)
    parser.add_argument("models", type=Path, help="a folder that keeps the GGUF files, 7 GB in all")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--mixes", nargs="+", default=MIXES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()

    granite = Granite(options.source, options.programs, options.models)
    models = {mix: granite.file(mix) for mix in options.mixes}
    print("Cells are with the plug-in / without it.")
    for table in options.tables:
        print()
        TABLES[table](options, models)


if __name__ == "__main__":
    main()
