"""Usage: install.py VERSION FOLDER

Makes an environment with the official wheel and the dependencies that it needs on a CPU. PyTorch
and pytest come from the environment that runs this, and the C++ operators from cpu_platform.py.
"""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

# Kernels for GPUs, and what only images, sound, tracing and other clouds' interfaces need.
LEFT_OUT = (
    *("torch", "nvidia", "flashinfer", "tilelang", "quack", "tokenspeed", "humming", "apache-tvm"),
    *("fastsafetensors", "instanttensor", "pynvvideocodec", "opencv", "numba", "ninja", "mistral"),
    *("opentelemetry", "anthropic", "mcp", "model-hosting"),
)


def main(version, folder):
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    pip = [f"{folder}/bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    pip += ["--disable-pip-version-check", "--no-warn-conflicts"]

    subprocess.run([*pip, "--no-deps", f"vllm=={version}"], check=True)
    for library in packages.glob("vllm/**/*.so"):
        library.unlink()
    (wheel,) = metadata.distributions(name="vllm", path=[str(packages)])
    wanted = [Requirement(line) for line in wheel.requires]
    for requirement in wanted:
        requirement.extras = set()
    light = [str(need) for need in wanted if not need.name.lower().startswith(LEFT_OUT)]
    # These come with an extra of FastAPI.
    subprocess.run([*pip, *light, "uvicorn", "uvloop"], check=True)
    add_platform(packages)


def add_platform(packages):
    (packages / "cpu_platform.py").symlink_to(Path(__file__).resolve().with_name("cpu_platform.py"))
    record = packages / "cpu_platform-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: cpu_platform\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[vllm.platform_plugins]\ncpu = cpu_platform:choose\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
