"""The Python that the README and examples/ show, on a small model."""

import re
import runpy
import sys
from pathlib import Path

import tokenizers
import transformers

import moefuse._layer
from small_models import VOCABULARY, build

ROOT = Path(__file__).parents[2]


def test_patch_model(tmp_path, monkeypatch, capsys):
    build("qwen3_moe").save_pretrained(tmp_path)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w3")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["patch_model.py", str(tmp_path), "--tokens", "4"])
    runpy.run_path(str(ROOT / "examples" / "patch_model.py"), run_name="__main__")
    output = capsys.readouterr().out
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
