"""On a machine with a Hopper GPU, the tests that need one cannot pass by skipping."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from command import why_no_gpu

PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-p",
    "no:cacheprovider",
    "-k",
    "counts_the_work and cuda",
]


@pytest.mark.parametrize(("capability", "status"), [("9.0", 1), ("7.5", 0)])
@pytest.mark.parametrize("language", ["Python", "C++"])
def test_a_gpu_that_the_library_cannot_use(tmp_path, language, capability, status):
    if not why_no_gpu():
        pytest.skip("needs a machine without a GPU")
    if language == "Python":
        command = [*PYTEST, Path(__file__).with_name("test_other_commands.py")]
    else:
        program = Path(os.environ.get("MOEFUSE_COMMAND", "")).parent / "tests/cuda/cuda_test"
        if not program.exists():
            pytest.skip("needs the C++ tests, built beside the command")
        command = [program, "--gtest_filter=Gpu.*"]
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho compute_cap\necho {capability}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env.pop("MOEFUSE_REQUIRE_GPU", None)
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
