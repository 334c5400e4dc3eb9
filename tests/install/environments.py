"""New environments outside the checkout, and what an installed package must do in one."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
# Nothing may lead to the checkout's own build.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name != "PYTHONPATH" and not name.startswith("MOEFUSE_")
}
# CMake's default. Under Python's name for the same compiler, ccache would know nothing.
ENVIRONMENT.setdefault("CXX", "c++")
PROGRAM = """
import importlib.metadata, importlib.util, pathlib, sys
import moefuse, numpy as np

package = pathlib.Path(moefuse.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").is_file()
assert not any(importlib.util.find_spec(name) for name in ("torch", "nvidia"))
assert any("nvrtc" in line and "cuda" in line for line in importlib.metadata.requires("moefuse"))
assert importlib.metadata.entry_points(group="torch_dynamo_backends", name="moefuse")

def mean_of(*shape):
    return np.full(shape, 1 / shape[-1], np.float32)

experts = moefuse.Experts(mean_of(4, 64, 64), mean_of(4, 64, 32))
layer = moefuse.Layer(mean_of(4, 64), moefuse.Routing(4, 2, normalize=True), experts)
print(f"{layer(np.ones((3, 64), np.float32))[0, 0]:.4f}")
"""


def run(folder, *command, **variables):
    environment = ENVIRONMENT | variables
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, *arguments, **variables):
    """Into the environment in `folder`, which is made if need be. Returns its programs' folder."""
    programs = folder / "env" / "bin"
    run(folder, sys.executable, "-m", "venv", "--without-pip", programs.parent)
    command = [*PIP, "--python", programs / "python", "install", "--no-compile"]
    run(folder, *command, *arguments, **variables)
    return programs


def assert_runs_a_layer(folder, programs):
    """From NumPy and from the command, with no compiler or other program on the path."""
    assert run(folder, programs / "python", "-c", PROGRAM, PATH=programs) == "0.7311\n"
    command = [programs / "moefuse", "run", "qwen3-30b", "--tokens", "1", "--device", "cpu"]
    run(folder, *command, "--output", "y.safetensors", PATH=programs)
    assert (folder / "y.safetensors").stat().st_size > 2 * 2048


def binaries(programs):
    return sorted(programs.parent.glob("lib/*/site-packages/moefuse/lib/*"))


def library_names(binary):
    """Those that it needs, and its own."""
    table = run(binary.parent, "readelf", "--dynamic", binary)
    return set(re.findall(r"\((?:NEEDED|SONAME)\).*\[(.*)\]", table))


def assert_keeps_its_libraries_to_itself(programs):
    """Otherwise a newer fmt or Highway that is loaded later would get ours."""
    files = {binary.name: binary for binary in binaries(programs)}
    names = set(files).union(*map(library_names, files.values()))
    assert not [name for name in names if name.startswith(("libfmt", "libhwy", "libtvm"))]
    module = files["moefuse_python.so"]
    exported = run(programs, "nm", "--dynamic", "--defined-only", "--format=posix", module)
    assert {re.match("__tvm_ffi_|moefuse_|.*", line)[0] for line in exported.splitlines()} == {
        "__tvm_ffi_",
        "moefuse_",
    }
