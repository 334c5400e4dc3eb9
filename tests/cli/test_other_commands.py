import json
import os
import re
import shutil

import pytest

from command import attempt, error_of, output_of
from fp8_checkpoint import EXPERTS, HIDDEN, TOP_K, WIDTH


def test_bench_counts_the_work(checkpoint, command_device):
    arguments = ["bench", checkpoint.folder, "--device", command_device, "--tokens", "1,0256"]
    report = json.loads(output_of(*arguments, "--json"))
    assert (report["layer"], report["random_weights"]) == (1, False)
    one, many = report["results"]
    weights = 3 * HIDDEN * WIDTH
    assert (one["experts_touched"], one["bytes"]) == (TOP_K, (TOP_K + 1) * weights)
    assert EXPERTS / 2 < many["experts_touched"] <= EXPERTS
    assert many["flops"] == 2 * 256 * (TOP_K + 1) * weights
    if limits := report["limits"]:
        least = max(
            many["bytes"] / limits["bytes_per_second"], many["flops"] / limits["flops_per_second"]
        )
        assert many["floor_us"] == pytest.approx(least * 1e6, abs=1.6)
        assert many["share_of_limit"] == pytest.approx(many["floor_us"] / many["time_us"])

    heading, *rows = output_of(*arguments).splitlines()[-3:]
    assert heading.endswith("share of the limit")
    assert [row.split()[0] for row in rows] == ["1", "256"]


@pytest.mark.parametrize(
    ("preset", "fact"),
    [
        ("qwen3-30b", "h = gate * sigmoid(gate) * up\n"),
        ("deepseek-v4-flash", "scores = sqrt(softplus(logits))"),
        ("minimax-m3", "min(gate, 7) * sigmoid(1.702 * min(gate, 7)) * (clip(up, -7, 7) + 1)"),
        ("deepseek-v3", "Of 8 groups of experts, keep the 4 whose best 2"),
        ("deepseek-v3", "weight = score / (sum of the chosen scores + 1e-20) * 2.5"),
    ],
)
def test_explain(preset, fact):
    report = output_of("explain", preset)
    assert fact in report
    assert "seeded random weights" in report
    assert re.search(r"(Hopper|sm_\d+) GPU, for bfloat16 hidden states:\n    ", report)


def test_a_folder_comes_before_a_preset_of_its_name(checkpoint, tmp_path):
    shutil.copytree(checkpoint.folder, tmp_path / "deepseek-v3")
    assert "(deepseek_v3, layer 1)" in output_of("explain", "deepseek-v3", cwd=tmp_path)


def test_warm_compiles_once(checkpoint, tmp_path):
    env = {"MOEFUSE_CACHE_DIR": str(tmp_path)}
    cold = attempt("warm", checkpoint.folder, env=env)
    if "NVRTC was not found" in cold.stderr and "MOEFUSE_NVRTC" not in os.environ:
        pytest.skip(cold.stderr.strip())
    assert cold.returncode == 0, cold.stderr
    count = cold.stdout.count(" compiled ")
    assert count > 0
    assert f"0 of {count} from the cache" in cold.stdout
    assert f"{count} of {count} from the cache" in output_of("warm", checkpoint.folder, env=env)


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("/proc", "cannot write to /proc: "),
        ("/dev/null/a", "Not a directory"),
        ("", "no cache folder"),
    ],
)
def test_warm_fails_if_it_cannot_keep_the_kernels(checkpoint, cuda_libraries, folder, cause):
    env = {"MOEFUSE_CACHE_DIR": folder, "XDG_CACHE_HOME": "", "HOME": ""}
    env["MOEFUSE_NVRTC"] = str(cuda_libraries.nvrtc("13.0"))
    assert cause in error_of("warm", checkpoint.folder, env=env)


def test_a_report_that_cannot_be_written_is_an_error():
    def fill_the_disk():
        os.dup2(os.open("/dev/full", os.O_WRONLY), 1)

    for arguments in (["explain", "qwen3-30b"], ["--version"]):
        assert "cannot write" in error_of(*arguments, preexec_fn=fill_the_disk)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("run", "--device --tokens --input --output"),
        ("check", "--device --tokens --activation"),
        ("bench", "--device --tokens --json --plot"),
        ("explain", "--device"),
        ("warm", "--dtype"),
    ],
)
def test_help(command, flags):
    assert f"\n  {command} " in output_of("--help")
    page = output_of(command, "--help")
    assert all(word in page for word in ["MODEL", "minimax-m3", "--layer", *flags.split()])


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("", 2, "subcommand is required"),
        ("chek qwen3-30b", 2, "chek"),
        ("run", 2, "MODEL is required"),
        ("run qwen3-30b --fast", 2, "--fast"),
        ("run qwen3-30b --tokens 1 --input x", 2, "excludes"),
        ("run qwen3-30b --tokens -1", 2, "--tokens"),
        ("check qwen3-30b --tokens 1,0", 2, "--tokens"),
        ("bench qwen3-30b --tokens many", 2, "--tokens"),
        ("run qwen3-30b --layer 1.5", 2, "--layer: expected a whole number from 0 to 4095"),
        ("run qwen3", 1, "minimax-m3, deepseek-v3), got 'qwen3'"),
        ("run qwen3-30b --layer 010", 1, "--layer: expected none for the preset qwen3-30b, got 10"),
        ("run qwen3-30b --device tpu", 1, "got 'tpu'"),
        ("check qwen3-30b --activation swiglu,gelu", 1, "got 'gelu'"),
        ("warm qwen3-30b --dtype int8", 1, "got 'int8'"),
    ],
)
def test_a_bad_argument_gets_one_line(arguments, status, cause):
    assert cause in error_of(*arguments.split(), status=status)


def test_a_dense_layer_is_told_which_are_moe(checkpoint):
    line = error_of("explain", checkpoint.folder, "--layer", 0)
    assert line.endswith("(1), got 0, which is dense")


def test_a_terminal_sees_progress_and_is_left_clean(checkpoint):
    screen, terminal = os.openpty()
    assert attempt("run", checkpoint.folder, "--device", "cpu", stderr=terminal).returncode == 0
    os.close(terminal)
    *shown, erased, rest = os.read(screen, 4096).decode().split("\r")
    os.close(screen)
    assert {"loading the weights: 0 s", "running: 0 s"} <= set(shown)
    assert (erased, rest) == (" " * len(shown[-1]), "")
