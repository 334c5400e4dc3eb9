import re

from command import attempt, output_of
from fp8_checkpoint import BLOCK, Fp8Checkpoint


def test_an_fp8_checkpoint_passes(checkpoint, command_device, monkeypatch):
    monkeypatch.delenv("MOEFUSE_SWAP_AB", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    on_gpu = command_device == "cuda"
    tokens = [1, 7, 64, 513, 4096] if on_gpu else [1, 7, 64, 513]
    report = output_of(
        "check",
        checkpoint.folder,
        f"--device={command_device}",
        f"--tokens={','.join(map(str, tokens))}",
        "--activation=swiglu,swigluoai",
    )
    assert report.endswith("\npassed\n")
    assert report.count(f"64 of {tokens[-1]} tokens met float64") == 2
    on_hopper = on_gpu and "wgmma" in output_of("explain", checkpoint.folder)
    assert report.count("with FP8 activations") == (2 if on_hopper else 0)
    settings = ["auto", "0", "1"] if on_gpu else ["2", "1", "3"]
    passing = rf"^  (?:swapAB|threads) (\w+)(?: +ok){{{len(tokens)},}}$"
    assert re.findall(passing, report, re.MULTILINE) == 2 * settings
    plain, clamped = re.findall(r"error against float64  +(.*)", report)
    assert plain != clamped


def test_a_preset_passes_and_is_said_to_be_random():
    report = output_of("check", "qwen3-30b", "--tokens", "3")
    assert "seeded random weights" in report
    assert report.endswith("\npassed\n")


def test_an_output_that_overflows_fails(command_device, tmp_path):
    model = Fp8Checkpoint(tmp_path)
    model.tensors[BLOCK + "shared_experts.down_proj.weight_scale_inv"][0, 0] = 1e37
    model.save()
    result = attempt("check", tmp_path, "--tokens", "1", "--device", command_device)
    assert result.returncode == 1
    assert "FAILED accuracy" in result.stdout
    assert "passed" not in result.stdout
    assert result.stderr.endswith("of the checks failed\n")
