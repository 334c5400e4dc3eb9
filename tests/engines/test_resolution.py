"""The engines pin much of what moefuse depends on, and pip must find a set that suits both."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    "engine", ["vllm==0.26.0", "vllm==0.36.0", "sglang==0.5.17", "sglang==1.0.1"]
)
def test_pip_resolves_moefuse_beside(engine):
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet"]
    command += ["--report=-", engine, f"{PROJECT}[cuda]"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    packages = [item["metadata"] for item in json.loads(result.stdout)["install"]]
    chosen = {package["name"]: package["version"] for package in packages}
    name, version = engine.split("==")
    assert chosen[name] == version
    assert {"moefuse", "apache-tvm-ffi", "torch"} <= chosen.keys()
