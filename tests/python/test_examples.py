"""The Python that the README and examples/ show, on a small model."""

import io
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import transformers

import moefuse._layer
from small_models import VOCABULARY, build

ROOT = Path(__file__).parents[2]


def run_example(name, *arguments):
    printed = io.StringIO()
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]), redirect_stdout(printed):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    print(printed.getvalue())
    return printed.getvalue()


def assert_the_losses_agree(output, steps):
    """And that the adapter has learnt the batch that the first step saw."""
    pairs = re.findall(r"Transformers ([\d.]+), moefuse ([\d.]+)", output)
    theirs, ours = ([float(loss) for loss in losses] for losses in zip(*pairs, strict=True))
    assert len(ours) == steps
    assert ours == pytest.approx(theirs, rel=0.02)
    assert ours[-4] < ours[0]
    return ours


@pytest.fixture
def folder(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w3")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(tmp_path)
    return tmp_path


def test_fine_tune(folder):
    text = folder / "text.txt"
    text.write_text(" ".join(f"w{i}" for i in range(VOCABULARY)))
    output = run_example("fine_tune.py", folder, "--text", text, "--steps", 8, "--tokens", 8)
    assert_the_losses_agree(output, steps=8)


def test_replay_routing(folder):
    output = run_example("replay_routing.py", folder)
    free, replayed = re.findall(r"(\d+) of \d+ choices differ", output)
    assert int(free) > int(replayed) == 0


def test_patch_model(folder):
    output = run_example("patch_model.py", folder, "--tokens", 4)
    assert "moefuse runs 2 of 2 MoE blocks" in output
    before, after = re.findall(r"tokens/s: (.*)", output)
    assert before == after


def test_the_readme(tmp_path, monkeypatch):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 4, "intermediate_size": 32}
    build("granitemoe", **sizes).save_pretrained(tmp_path)
    monkeypatch.setattr(moefuse._layer, "folder_for", lambda *_: tmp_path)
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    names = {}
    exec(code, names)
    assert names["y"].shape == names["x"].shape
    assert names["y"].isfinite().all()
