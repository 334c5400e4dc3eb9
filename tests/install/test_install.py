"""Each way to install the package runs a layer, in a new environment outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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


def run(folder, *command):
    result = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    # Beside build/, so that ccache knows the library's objects.
    run(folder, *PIP, "wheel", "--no-deps", f"-Cbuild-dir={ROOT / 'build-wheel'}", ROOT)
    (path,) = folder.glob("moefuse-*-py3-none-*.whl")
    return path


def source_package(folder):
    run(folder, sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
    (path,) = folder.glob("moefuse-*.tar.gz")
    return path


def git(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(
    "package", [wheel, *(pytest.param(p, marks=pytest.mark.full) for p in (source_package, git))]
)
def test_it_installs_and_runs_a_layer(tmp_path, package):
    programs = tmp_path / "env" / "bin"
    run(tmp_path, sys.executable, "-m", "venv", "--without-pip", programs.parent)
    install = ["--python", programs / "python", "install", "--no-compile"]
    run(tmp_path, *PIP, *install, package(tmp_path), "numpy")
    assert run(tmp_path, programs / "python", "-c", PROGRAM) == "0.7311\n"
    command = [programs / "moefuse", "run", "qwen3-30b", "--tokens", "1", "--device", "cpu"]
    run(tmp_path, *command, "--output", "y.safetensors")
    assert (tmp_path / "y.safetensors").stat().st_size > 2 * 2048
