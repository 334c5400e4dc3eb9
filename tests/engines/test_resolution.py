"""The engines pin much of what moefuse depends on, and pip must find a set that suits both."""

import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

MOEFUSE = f"{Path(__file__).resolve().parents[2]}[cuda]"
# An index may lack a release that an engine pins. Only those that moefuse needs too must be there.
SHARED = "apache-tvm-ffi|huggingface|nvidia-cuda-nvrtc"
ABSENT = re.compile(rf"No matching distribution found for (?!{SHARED})(\S+==\S+)")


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
    result, absent = dry_run(engine, MOEFUSE), ()
    while (missing := ABSENT.search(result.stderr)) and missing[1] not in absent:
        absent += (missing[1],)
        (wheel,) = chosen(dry_run("--no-deps", engine)).values()
        needs = [need for need in wheel["requires_dist"] if not need.startswith(absent)]
        result = dry_run(*needs, MOEFUSE)
    assert {"moefuse", "apache-tvm-ffi", "torch"} <= chosen(result).keys()
    if absent:
        warnings.warn(f"{engine} resolved without {absent}, which the index lacks", stacklevel=1)
