"""What CMake says of a llama.cpp's source, before anything is compiled."""

import os
import subprocess
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / "integrations/llama.cpp/source.cmake"
SOURCE = Path(os.environ["MOEFUSE_LLAMA_SOURCE"])
FILES = ("CMakeLists.txt", "include/ggml.h", "src/ggml-impl.h", "src/ggml-backend-impl.h")


def complaint(source):
    command = ["cmake", f"-DMOEFUSE_LLAMA_SOURCE={source}", "-P", CHECK]
    result = subprocess.run(command, capture_output=True, text=True)
    return " ".join(result.stderr.split()) if result.returncode else None


def test_the_pinned_source_passes_and_another_folder_does_not(tmp_path):
    assert complaint(SOURCE) is None
    assert "expected llama.cpp's source folder" in complaint(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("API_VERSION 3", "API_VERSION 1", "expected ggml's back-end API 2 or 3, got API 1"),
        ("API_VERSION 3", "API_VERSION 4", "expected ggml's back-end API 2 or 3, got API 4"),
        ("uint64_t uid", "", "expected a ggml that declares 'uint64_t uid'"),
    ],
)
def test_an_unsupported_source_is_named(old, new, message, tmp_path):
    for name in FILES:
        copy = tmp_path / "ggml" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text((SOURCE / "ggml" / name).read_text().replace(old, new))
    assert message in complaint(tmp_path)
