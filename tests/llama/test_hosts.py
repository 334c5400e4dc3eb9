"""Programs that the plug-in must stay out of."""

import os
import re
import subprocess

import pytest

from host import IS_PACKAGED, run


def refusal(**variables):
    result = run("llama-bench", "--list-devices", **variables)
    assert "moefuse" not in result.stdout
    return re.search("moefuse: not loaded: (.*)", result.stderr)[1]


def test_its_own_host_lists_it():
    assert "moefuse" in run("llama-bench", "--list-devices").stdout


@pytest.mark.parametrize(
    ("function", "answer", "message"),
    [
        ("ggml_version", "0.9.4", r"built for ggml [\d.]+ \(\w+\), .* has 0.9.4 .*`make llama`"),
        ("ggml_commit", "0123abc", r"this program has [\d.]+ \(0123abc\)\. .*MOEFUSE_LLAMA_SOURCE"),
        ("ggml_commit", "unknown", r"this program has [\d.]+ \(unknown\)\. .*MOEFUSE_LLAMA_SOURCE"),
        ("ggml_op_name", "ADD1", "is ADD_ID in the plug-in's ggml, and ADD1 in this program's"),
    ],
)
def test_another_ggml_is_refused_and_the_program_goes_on(function, answer, message, tmp_path):
    other = tmp_path / "other.so"
    source = f'const char* {function}() {{ return "{answer}"; }}'
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", other, "-"], input=source.encode(), check=True
    )
    assert re.search(message, refusal(LD_PRELOAD=str(other)))


@pytest.mark.skipif(not IS_PACKAGED, reason="it needs conda-forge's build")
def test_the_packaged_build_is_told_which_plugin_fits():
    assert "`make llama-conda`" in refusal(
        GGML_BACKEND_PATH=os.environ["MOEFUSE_LLAMA_OTHER_PLUGIN"]
    )
