"""Under a cap of 8 GB: what is past a limit is refused before any work, and small layers run."""

import json
import re
import resource
import shutil

import pytest

from command import error_of, output_of
from fp8_checkpoint import CONFIG

CAP = 8 << 30


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))


# Each thread reserves a stack and a heap, so a large machine's cores alone could pass the cap.
CAPPED = {"preexec_fn": cap_memory, "env": {"OMP_NUM_THREADS": "4"}, "timeout": 60}
ON_CPU = ("--device", "cpu")


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint.folder, tmp_path / "copy")


def test_a_small_layer_runs(checkpoint):
    assert output_of("check", checkpoint.folder, *ON_CPU, **CAPPED).endswith("passed\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_routed_experts": 1028}, "num_experts: expected 1 to 1024"),
        ({"n_routed_experts": 2**31 - 4}, "num_experts: expected 1 to 1024"),
        ({"n_routed_experts": 2**40}, "n_routed_experts: expected a whole number"),
        ({"n_routed_experts": 128, "num_experts_per_tok": 33}, "top_k: expected 1 to 32"),
        ({"hidden_size": 2**20 + 32}, "hidden_size: expected at most 1048576"),
        ({"moe_intermediate_size": 2**30}, "moe_intermediate_size: expected at most 1048576"),
        ({"n_shared_experts": 2**30}, "n_shared_experts: expected at most 1048576 rows"),
        ({"num_hidden_layers": 2**30}, "num_hidden_layers: expected at most 4096"),
        ({"deep": json.loads("[" * 64 + "]" * 64)}, "nested at most 64 deep"),
    ],
)
def test_a_config_past_a_limit(folder, options, message):
    (folder / "config.json").write_text(json.dumps(CONFIG | options))
    line = error_of("run", folder, *ON_CPU, "--output", folder / "y", **CAPPED)
    assert re.search(f"config.json: .*{message}", line)
    assert not (folder / "y").exists()


@pytest.mark.parametrize("pattern", ["config.json", "*.safetensors"])
def test_a_terabyte_of_json(folder, pattern):
    for path in folder.glob(pattern):
        with path.open("wb") as file:
            file.write((1 << 39).to_bytes(8, "little"))
            file.truncate(1 << 40)
    assert "at most 100000000 bytes" in error_of("run", folder, *ON_CPU, **CAPPED)
    shutil.rmtree(folder)


def test_too_many_tokens(checkpoint):
    command = ("run", checkpoint.folder, *ON_CPU, "--tokens")
    assert "to 16777216" in error_of(*command, 2**24 + 1, status=2, **CAPPED)
    assert error_of(*command, 2**24, **CAPPED) == "moefuse: out of memory"


def test_weights_that_do_not_fit():
    assert error_of("run", "deepseek-v3", *ON_CPU, **CAPPED) == "moefuse: out of memory"
