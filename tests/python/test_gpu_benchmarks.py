"""The benchmarks that the manual asks users to run still do, on a small layer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from small_layer import needs_gpu, on_hopper

pytestmark = [needs_gpu, pytest.mark.full]

BENCHMARKS = Path(__file__).parents[2] / "bench/gpu"
SHAPE = "1024x256x16x2"


def python(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=environment, text=True, cwd=BENCHMARKS)


def first_column(table):
    return [line.split()[0] for line in table.splitlines() if line.strip()]


def test_layers(tmp_path):
    pytest.importorskip("matplotlib")
    cells = "--formats", "bf16", "--shapes", SHAPE, "--tokens", "8"
    python("run.py", *cells, "--output", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [layer["contender"] for layer in results["layers"]] == ["moefuse", "grouped-mm"]
    assert (tmp_path / "chart.svg").exists()


@on_hopper
def test_one_rank():
    torchrun = "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"
    table = python(*torchrun, "distributed.py", "--shape", SHAPE, "--tokens", "1", "64")
    assert first_column(table)[-2:] == ["1", "64"]


def test_compiled_routing():
    assert first_column(python("compiled_routing.py"))[-2:] == ["1", "4096"]


def test_patched_block():
    assert first_column(python("patched_block.py", "--family", "qwen3_moe")) == ["qwen3_moe"] * 4
