"""Finds the NVRTC that the `cuda` extra installs, which is on no library search path."""

import os
from importlib import metadata


def use_packaged_nvrtc() -> None:
    """Points MOEFUSE_NVRTC at PyPI's library, unless the user has set it."""
    if os.environ.get("MOEFUSE_NVRTC"):
        return
    try:
        files = metadata.files("nvidia-cuda-nvrtc") or []
    except metadata.PackageNotFoundError:
        return
    for file in files:
        if file.name.startswith("libnvrtc.so."):
            os.environ["MOEFUSE_NVRTC"] = str(file.locate())
