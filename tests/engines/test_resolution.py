"""The engines pin much of what moefuse depends on, and pip must find a set that suits both."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

MOEFUSE = f"{Path(__file__).resolve().parents[2]}[cuda]"
# Not every index has what SGLang 1.0.1 pins of these, or what they need in turn.
SCARCE = ("sgl-", "sglang-kernel", "tml-renderers", "flashinfer")


def dry_run(*arguments):
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command += ["--report=-", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def chosen(result):
    assert result.returncode == 0, result.stderr
    packages = [item["metadata"] for item in json.loads(result.stdout)["install"]]
    return {package["name"]: package for package in packages}


@pytest.mark.parametrize(
    "engine", ["vllm==0.26.0", "vllm==0.36.0", "sglang==0.5.17", "sglang==1.0.1"]
)
def test_pip_resolves_moefuse_beside(engine):
    result = dry_run(engine, MOEFUSE)
    if engine == "sglang==1.0.1" and "No matching distribution" in result.stderr:
        warnings.warn(f"{engine} does not resolve here, so {SCARCE} are left out", stacklevel=1)
        needs = chosen(dry_run("--no-deps", engine))["sglang"]["requires_dist"]
        result = dry_run(*(need for need in needs if not need.startswith(SCARCE)), MOEFUSE)
    assert {"moefuse", "apache-tvm-ffi", "torch"} <= chosen(result).keys()
