"""The order of docs/architecture.md: a folder includes only those above it."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [path for path in (ROOT / "src").rglob("*") if path.suffix in (".h", ".cpp", ".cuh")]
FOLDERS = re.findall(r"^\| `src/(\S+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
GENERATIONS = [folder for folder in FOLDERS if re.search(r"/sm\d+$", folder)]


def includes():
    for path in SOURCES:
        for name in re.findall(r'^#include "(?!moefuse/)(.*)/[^/]*"', path.read_text(), re.M):
            yield path, path.parent.relative_to(ROOT / "src").as_posix(), name


def test_a_folder_includes_only_those_above_it():
    found = list(includes())
    assert len(found) > len(SOURCES)
    assert [
        f"{path} includes {other}"
        for path, own, other in found
        if FOLDERS.index(other) > FOLDERS.index(own)
    ] == []


def test_no_gpu_generation_is_included_from_outside():
    assert GENERATIONS
    assert [path for path, own, other in includes() if other in GENERATIONS and other != own] == []


def test_the_reference_shares_no_arithmetic():
    assert {other for _, own, other in includes() if own == "reference"} == {"core", "reference"}


def test_no_source_folder_holds_over_24_files():
    roots = ("include", "src", "cli", "python", "integrations")
    files = [path for root in roots for path in (ROOT / root).rglob("*") if path.is_file()]
    sizes = Counter(path.parent for path in files if path.suffix != ".pyc")
    assert {folder: size for folder, size in sizes.items() if size > 24} == {}
