import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from command import error_of, output_of


@pytest.mark.parametrize("release", ["11.8", "12.1", "12.3"])
def test_an_old_release_is_refused_by_name(checkpoint, cuda_libraries, release):
    file = cuda_libraries.nvrtc(release)
    line = error_of("warm", checkpoint.folder, env={"MOEFUSE_NVRTC": str(file)})
    assert f"{file}: expected NVRTC 12.4 or later, got {release}" in line


@pytest.mark.parametrize(
    ("driver", "on_path", "in_cuda_home", "chosen"),
    [
        (13, ["12.4", "13.9"], None, "13.9"),
        (12, ["12.4", "13.9"], None, "12.4"),
        (12, ["13.9", "12.1"], "12.4", "12.4"),
    ],
)
def test_the_library_takes_one_that_the_driver_can_load(
    checkpoint, cuda_libraries, tmp_path, driver, on_path, in_cuda_home, chosen
):
    files = [cuda_libraries.driver(driver), *map(cuda_libraries.nvrtc, on_path)]
    env = {
        "MOEFUSE_NVRTC": "",
        "MOEFUSE_CACHE_DIR": str(tmp_path),
        "LD_LIBRARY_PATH": ":".join(str(file.parent) for file in files),
        "CUDA_HOME": str(cuda_libraries.nvrtc(in_cuda_home).parents[1]) if in_cuda_home else "",
    }
    output_of("warm", checkpoint.folder, env=env)
    assert f"NVRTC {chosen} ".encode() in next(tmp_path.iterdir()).read_bytes()[:32]


@pytest.mark.parametrize(
    ("driver", "releases", "chosen"),
    [
        (13, ["12.8", "13.0"], "13.0"),
        (12, ["12.8", "13.0"], "12.8"),
        (13, ["12.8"], "12.8"),
        (12, ["13.0"], None),
        (12, ["12.1"], None),
    ],
)
def test_the_package_takes_one_that_the_driver_can_load(
    cuda_libraries, tmp_path, driver, releases, chosen
):
    for release in releases:
        name = "nvidia_cuda_nvrtc" + ("_cu12" if release < "13" else "")
        info = tmp_path / f"{name}-{release}.1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {release}.1\n")
        (info / "RECORD").write_text(f"{cuda_libraries.nvrtc(release)},,\n")
    (tmp_path / "moefuse").symlink_to(Path(importlib.util.find_spec("moefuse").origin).parent)
    env = os.environ | {"MOEFUSE_NVRTC": "", "PYTHONPATH": str(tmp_path)}
    env["LD_LIBRARY_PATH"] = str(cuda_libraries.driver(driver).parent)
    # Without site-packages, where the real ones are.
    command = [sys.executable, "-Sc", "import os, moefuse; print(os.environ['MOEFUSE_NVRTC'])"]
    found = subprocess.check_output(command, env=env, text=True).strip()
    assert found == (str(cuda_libraries.nvrtc(chosen)) if chosen else "")
