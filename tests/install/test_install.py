"""Each way to build and install the package runs a layer."""

import sys

import pytest

from environments import (
    PIP,
    ROOT,
    assert_keeps_its_libraries_to_itself,
    assert_runs_a_layer,
    install,
    run,
)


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
    # The same, where pip unpacks the source.
    paths = {"TMPDIR": tmp_path, "CCACHE_BASEDIR": tmp_path, "SKBUILD_BUILD_DIR": "build-pip"}
    programs = install(tmp_path, package(tmp_path), "numpy", **paths)
    assert_runs_a_layer(tmp_path, programs)
    assert_keeps_its_libraries_to_itself(programs)
