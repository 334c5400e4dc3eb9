"""Runs the moefuse command: the one that MOEFUSE_COMMAND names, or else the one on PATH."""

import functools
import os
import subprocess


def attempt(*arguments, env=None, timeout=600, stderr=subprocess.PIPE, **options):
    return subprocess.run(
        [os.environ.get("MOEFUSE_COMMAND", "moefuse"), *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=stderr,
        encoding="utf-8",
        env={**os.environ, **(env or {})},
        timeout=timeout,
        **options,
    )


def output_of(*arguments, **options):
    result = attempt(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


def error_of(*arguments, status=1, **options):
    result = attempt(*arguments, **options)
    assert result.returncode == status, result.stdout + result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("moefuse: ")
    return line


@functools.cache
def why_no_gpu():
    """Empty if there is a GPU."""
    result = attempt("explain", "qwen3-30b", "--device", "cuda")
    # A crash, or a preset that the kernels refuse, is a failure and no reason to skip.
    assert result.returncode in (0, 1), result.stderr
    assert not result.stderr.startswith("moefuse: --device"), result.stderr
    return result.stderr.strip()
