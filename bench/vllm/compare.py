"""Times whole models in vLLM on one GPU, with its own MoE back ends and with moefuse."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tables
from setups import MOEFUSE, SUITES, Record

STAGES = ("trial", "timing")
ENVIRONMENT = {
    # With the engine in the caller's process, every run schedules the same batches.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Ahead-of-time mode has an Inductor cache for each model, which a trial could not fill.
    "VLLM_USE_AOT_COMPILE": "0",
    # The warm-up compiles for minutes, mostly kernels that no cell uses.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


@contextmanager
def waiting_engine(
    suite: str, contender: str, folder: Path, trial: bool
) -> Iterator["subprocess.Popen[bytes]"]:
    """An engine's process, which leaves the GPU alone until it reads a line."""
    folder.mkdir(parents=True)
    environment = {**os.environ, **ENVIRONMENT}
    environment["VLLM_BATCH_INVARIANT"] = str(int(SUITES[suite].batch_invariant))
    environment.pop("MOEFUSE_ENABLE", None)
    if contender == MOEFUSE:
        environment["MOEFUSE_ENABLE"] = "1"
    command = [sys.executable, str(Path(__file__).with_name("engine.py")), suite, contender]
    command += [str(folder), *(["--trial"] if trial else [])]
    with (
        (folder / "log.txt").open("w") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, bufsize=0
        ) as process,
    ):
        yield process


def run_stage(suites: list[str], output: Path, trial: bool) -> None:
    """Trials run side by side, to fill the compilers' caches. Timed engines have the card alone."""
    shutil.rmtree(output, ignore_errors=True)
    with ExitStack() as stack:
        engines = {
            f"{contender} on {suite}": stack.enter_context(
                waiting_engine(suite, contender, output / suite / contender, trial)
            )
            for suite in suites
            for contender in SUITES[suite].contenders
        }
        for name, process in engines.items():
            print("trying" if trial else "timing", name, file=sys.stderr)
            if trial:
                assert process.stdin
                process.stdin.write(b"\n")
            else:
                process.communicate(b"\n")


def collect(suite: str, output: Path) -> tuple[dict[str, Record], list[str]]:
    """The results of the engines that finished, and what went wrong."""
    engines, faults = {}, []
    for contender in SUITES[suite].contenders:
        folder = output / suite / contender
        saved = folder / "results.json"
        results = json.loads(saved.read_text()) if saved.exists() else {}
        if "kernels" in results:
            engines[contender] = results
            faults += [f"{folder}: {fault}" for fault in tables.faults(contender, results)]
        else:
            faults.append(f"{folder}: the engine did not finish; see log.txt there")
    return engines, faults


def report(suite: str, engines: dict[str, Record], output: Path) -> None:
    print(f"## {suite}, {engines[MOEFUSE]['system']}\n")
    print(tables.speeds(SUITES[suite], engines))
    (output / suite / "profiles.md").write_text("\n".join(tables.profiles(engines)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--output", type=Path, default=Path("build/bench-vllm"), help="a folder")
    options = parser.parse_args()

    for stage in options.stages:
        output = options.output.resolve() / stage
        run_stage(options.suites, output, trial=stage == "trial")
        all_faults = []
        for suite in options.suites:
            engines, faults = collect(suite, output)
            all_faults += faults
            if stage == "timing" and not faults:
                report(suite, engines, output)
        if all_faults:
            sys.exit("\n".join(all_faults))


if __name__ == "__main__":
    main()
