import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moefuse

PACKAGE = Path(moefuse.__file__).parent


def python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "MOEFUSE_NVRTC"}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=inherited | environment, text=True).strip()


def test_public_names():
    names = [
        "Activation",
        "Experts",
        "Layer",
        "Routing",
        "experts_of",
        "fusion_counts",
        "patch",
        "record_routing",
        "replay_routing",
        "route",
        "unpatch",
    ]
    assert sorted(moefuse.__all__) == names
    assert all(callable(getattr(moefuse, name)) for name in moefuse.__all__)
    assert not hasattr(moefuse, "native")
    assert (PACKAGE / "py.typed").is_file()


def test_importing_loads_no_framework():
    code = "import sys, moefuse; print({'torch', 'numpy', 'jax', 'cupy'} & set(sys.modules))"
    assert python("-c", code) == "set()"


def test_a_copy_works_without_pytorch(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "moefuse", symlinks=True)
    code = """
import sys
sys.modules["torch"] = None
import moefuse, numpy
logits = numpy.array([[1, 3, 2]], numpy.float32)
print(moefuse.__file__, moefuse.route(logits, moefuse.Routing(3, 2))[0].tolist())
"""
    output = python("-c", code, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert output == f"{tmp_path}/moefuse/__init__.py [[1, 2]]"


def test_the_package_starts_the_command():
    assert "explain" in python("-m", "moefuse", "--help")


def test_packaged_nvrtc_is_found_and_the_users_choice_is_kept():
    pytest.importorskip("nvidia.cu13")
    code = "import os, moefuse; print(os.environ['MOEFUSE_NVRTC'])"
    found = Path(python("-c", code))
    assert found.is_file()
    assert found.name.startswith("libnvrtc.so")
    assert python("-c", code, MOEFUSE_NVRTC="chosen.so") == "chosen.so"
