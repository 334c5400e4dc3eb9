"""Finds the NVRTC that pip installs, which is on no library search path."""

import ctypes
import os
from importlib import metadata

# Newest first. PyTorch depends on one of them.
_PACKAGES = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
_OLDEST_RELEASE = (12, 4)


def use_packaged_nvrtc() -> None:
    """Points MOEFUSE_NVRTC, unless it is set, at a library from PyPI that suits the driver.

    Without one the variable stays unset, and the library searches the system.
    """
    if os.environ.get("MOEFUSE_NVRTC"):
        return
    for name in _PACKAGES:
        try:
            package = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        major, minor = map(int, package.version.split(".")[:2])
        if (major, minor) < _OLDEST_RELEASE or not _driver_can_load(major):
            continue
        for file in package.files or []:
            if file.name.startswith("libnvrtc.so."):
                os.environ["MOEFUSE_NVRTC"] = str(file.locate())
                return


def _driver_can_load(major: int) -> bool:
    """True without a driver too. Asking starts no GPU, so the process can still fork."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return True
    return status != 0 or major <= version.value // 1000
