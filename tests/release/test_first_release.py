"""Release 0.1.0's own tests and examples, from Git's history, against today's library."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "5ea4378"

# Only a test of private names, of the list of names, or of a refusal or fault since mended may
# stand here. Each key is the start of a test's id.
REFUSED = "python/test_published_formats.py::test_the_rest_is_refused_by_name"
LEFT_OUT = {
    "python/test_package.py::test_public_names": "the list of names, which has grown",
    "metal/test_metal.py::test_what_has_no_kernel_is_refused": "the private `_native`'s arguments",
    "gguf/test_dequantiser.py": "a test program's arguments, which follow the private cpu/int8.h",
    "python/test_patch.py::test_no_weights_are_held_twice": (
        "a fault: it expects gate and up to be joined, which lost one of them on saving"
    ),
    "python/test_streams.py::test_a_warm_call_allocates_only_its_result": (
        "a fault: it expects scratch memory that PyTorch can neither see nor free"
    ),
    "python/test_patch.py::test_gradients_are_refused": "a refusal of gradients",
    "python/test_patch.py::test_compiles_as_one_graph": "a refusal of gradients, when compiled",
    "python/test_options.py::test_bad_options[<lambda>-format: .* got 'nvfp4']": (
        "a refusal of NVFP4"
    ),
    "llama/test_models.py::test_another_format_stays_with_ggml": "a refusal of Q5_0",
    f"{REFUSED}[options0-": "a refusal of ModelOpt's checkpoints",
    f"{REFUSED}[options1-": "a refusal of NVFP4",
    f"{REFUSED}[options2-": "a refusal of INT4 in groups of 128",
    f"{REFUSED}[options3-": "a refusal of INT8",
    f"{REFUSED}[options4-": "a refusal of zero points",
}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """Today's last commit and build, with the release's tests, examples and README."""
    tree = tmp_path_factory.mktemp("release") / "moefuse"
    run("git", "clone", "--quiet", "--shared", ROOT, tree)
    for folder in ("tests", "examples"):
        shutil.rmtree(tree / folder)
    run("git", "checkout", RELEASE, "--", "tests", "examples", "README.md", cwd=tree)
    # The tests of the llama.cpp plug-in import it.
    run("git", "checkout", RELEASE, "--", "bench/cpu/random_gguf.py", cwd=tree)
    (tree / "bench/cpu/random_gguf.py").rename(tree / "tests/llama/random_gguf.py")
    (tree / "build").mkdir()
    (tree / "build/tests").symlink_to(ROOT / "build/tests")
    return tree


@pytest.mark.parametrize("folder", ["cli", "install", "llama", "metal", "python"])
def test_its_python_tests_pass(tree, folder):
    left_out = [f"--deselect=tests/{test}" for test in LEFT_OUT]
    # So that ccache knows the library's objects, wherever pip builds it.
    paths = {"TMPDIR": tree.parent, "CCACHE_BASEDIR": tree.parent, "SKBUILD_BUILD_DIR": "build-pip"}
    # That run clears its own temporary folder, which must not be this one's.
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tree.parent / 'temporary'}"]
    command += ["--override-ini=addopts=", *left_out, f"tests/{folder}"]
    summary = run(*command, cwd=tree, env=os.environ | paths).splitlines()[-1]
    print(f"{folder}: {summary}")
    assert " passed" in summary


def test_its_cpp_example_builds_and_runs(tree, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("cmake", "--install", ROOT / "build", "--prefix", prefix)
    run("cmake", "-G", "Ninja", "-S", tree / "examples", "-B", build, f"-Dmoefuse_ROOT={prefix}")
    run("cmake", "--build", build)
    assert run(build / "layer").startswith("y[0][0] = 0.731")
