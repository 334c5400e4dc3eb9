import os
import resource
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from command import error_of, output_of, why_no_gpu
from fp8_checkpoint import HIDDEN


def save_input(path, shape, dtype=np.float32, name="hidden_states"):
    x = np.random.default_rng(1).normal(size=shape).astype(dtype)
    save_file({name: x}, path)
    return x


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, HIDDEN), "float32"), ((2, 3, HIDDEN), "float16")]
)
def test_output_is_the_layers(checkpoint, command_device, tmp_path, shape, dtype):
    file = tmp_path / "states.safetensors"
    x = save_input(file, shape, dtype)
    report = output_of(
        "run", checkpoint.folder, "--device", command_device, "--input", file, "--output", file
    )
    y = load_file(file)["hidden_states"]
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    expected = np.apply_along_axis(checkpoint.layer, -1, x)
    # The GPU's FP8 activations cost about 4.3% against exact values.
    bound = 1e-2 if command_device == "cpu" else 6e-2
    assert np.linalg.norm(y - expected) < bound * np.linalg.norm(expected)
    assert "(deepseek_v3, layer 1)" in report
    assert os.listdir(tmp_path) == [file.name]


def test_no_tokens(checkpoint, tmp_path):
    save_input(tmp_path / "x", (0, HIDDEN))
    output_of("run", checkpoint.folder, "--input", tmp_path / "x", "--output", tmp_path / "y")
    assert load_file(tmp_path / "y")["hidden_states"].shape == (0, HIDDEN)


def test_random_tokens_repeat(checkpoint, tmp_path):
    for name in "ab":
        output_of("run", checkpoint.folder, "--tokens", 3, "--output", name, cwd=tmp_path)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert b'"dtype":"BF16","shape":[3,512]' in (tmp_path / "a").read_bytes()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (2, 64)}, "hidden_states: expected shape [..., 512], got [2, 64]"),
        ({"shape": (2, HIDDEN), "dtype": "float64"}, "expected dtype F32 or F16 or BF16, got F64"),
        ({"shape": (2, HIDDEN), "name": "a\nb"}, "expected a tensor named hidden_states, got a b"),
    ],
)
def test_bad_input_is_named(checkpoint, tmp_path, options, cause):
    x = tmp_path / "x.safetensors"
    save_input(x, **options)
    line = error_of("run", checkpoint.folder, "--input", x, "--output", tmp_path / "y")
    assert line.startswith(f"moefuse: {x}: ")
    assert line.endswith(cause)
    assert os.listdir(tmp_path) == [x.name]


def test_a_cut_shard_leaves_no_output(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint.folder, tmp_path / "model")
    shard = folder / "model-00002-of-000002.safetensors"
    os.truncate(shard, shard.stat().st_size - 1)
    assert f"{shard}: cut short" in error_of("run", folder, "--output", tmp_path / "y")
    assert os.listdir(tmp_path) == ["model"]


def test_a_failed_write_keeps_the_old_output(checkpoint, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    y = tmp_path / "y"
    y.write_text("old")
    line = error_of(
        "run", checkpoint.folder, "--device", "cpu", "--output", y, preexec_fn=limit_file_size
    )
    assert line.endswith(f"{y}: cannot write it: File too large")
    assert os.listdir(tmp_path) == ["y"]
    assert y.read_text() == "old"


def test_output_goes_through_a_link_and_never_replaces_a_pipe(checkpoint, tmp_path):
    (tmp_path / "target").touch()
    (tmp_path / "link").symlink_to("target")
    output_of("run", checkpoint.folder, "--output", tmp_path / "link")
    assert (tmp_path / "target").stat().st_size > 0

    os.mkfifo(tmp_path / "pipe")
    assert "pipe or device" in error_of("run", checkpoint.folder, "--output", tmp_path / "pipe")
    assert "No such file" in error_of("run", checkpoint.folder, "--output", tmp_path / "no" / "y")


def test_without_a_gpu_auto_says_why_and_cuda_fails(checkpoint):
    if not why_no_gpu():
        pytest.skip("needs a machine without a GPU")
    why = output_of("run", checkpoint.folder).split("not on a GPU: ")[1].splitlines()[0]
    assert why in error_of("run", checkpoint.folder, "--device", "cuda")
