"""The package's command, with the Hub's real client. Offline, that reads only its cache."""

import os
import shutil
import subprocess
import sys

import pytest

from command import error_of, output_of

COMMIT = "c0ffee" * 6 + "abcd"


def packaged(*arguments):
    command = [sys.executable, "-m", "moefuse", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=1800)


@pytest.fixture
def cached(checkpoint, tmp_path, monkeypatch):
    """The checkpoint is owner/model."""
    model = tmp_path / "cache" / "models--owner--model"
    shutil.copytree(checkpoint.folder, model / "snapshots" / COMMIT)
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text(COMMIT)
    monkeypatch.setenv("HF_HUB_CACHE", str(model.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)


def test_a_name_runs_as_its_folder_does(cached, checkpoint, tmp_path):
    # Before MODEL stands a new file, whose name looks like one on the Hub too.
    (tmp_path / "out").mkdir()
    result = packaged("run", "--output", "out/hub", "--layer=1", "owner/model")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("model   owner/model (deepseek_v3, layer 1)\n")
    assert packaged("run", "--output", "out/folder", checkpoint.folder).returncode == 0
    assert (tmp_path / "out/hub").read_bytes() == (tmp_path / "out/folder").read_bytes()


def test_a_folder_comes_before_the_hub(cached):
    os.makedirs("owner/model")
    assert "owner/model/config.json: cannot open it" in packaged("run", "owner/model").stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("explain owner/other", 1, "owner/other: expected a checkpoint folder or a model on the"),
        ("explain owner/model --layer 0", 1, "got 0, which is dense"),
        ("explain owner/other --fast", 2, "--fast"),
    ],
)
def test_a_fault_gets_one_line(cached, arguments, status, cause):
    result = packaged(*arguments.split())
    (line,) = result.stderr.splitlines()
    assert result.returncode == status
    assert line.startswith("moefuse: ")
    assert cause in line


def test_help_fetches_nothing(cached):
    assert packaged("run", "owner/other", "--help").stdout == output_of("run", "--help")


def test_the_command_without_python_says_which_one_can(cached):
    assert "The command that pip installs" in error_of("run", "owner/model")


@pytest.mark.full
def test_a_trained_model_from_the_hub():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    result = packaged("check", name, "--layer", 3, "--tokens", 1)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{name} (granitemoe, layer 3)" in result.stdout
