"""Where a GPU is required, a test that skips for want of one fails. See also support/gpu.h."""

import functools
import os
import re
import subprocess

import pytest

WANTS_A_GPU = re.compile(r"needs (a |an )?(Hopper |CUDA |NVIDIA )?(GPU|CUDA)|NVRTC")


@functools.cache
def gpu_is_required():
    if "MOEFUSE_REQUIRE_GPU" in os.environ:
        return os.environ["MOEFUSE_REQUIRE_GPU"] != "0"
    query = "nvidia-smi --query-gpu=compute_cap --format=csv"
    return bool(re.search(r"^([89]|1[0-2])\.\d$", subprocess.getoutput(query), re.M))


def forbid_skip(report):
    reason = report.longrepr[2] if report.skipped and isinstance(report.longrepr, tuple) else ""
    if WANTS_A_GPU.search(reason) and gpu_is_required():
        report.outcome = "failed"
        report.longrepr = f"{reason}, but this run requires one (MOEFUSE_REQUIRE_GPU=0 lifts that)"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))
