"""`Layer.from_pretrained` with a hub name, against a stand-in for the hub."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch

import moefuse
from small_models import build, probe_inputs
from twins import ON_EXPERTS, with_lora

COMMIT = "c0ffee" * 6 + "abcd"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder that is served as owner/model, and the snapshot that downloads go to."""
    served, snapshot = tmp_path / "served", tmp_path / COMMIT
    snapshot.mkdir()

    def download(repo_id, allow_patterns, revision=None):
        if repo_id != "owner/model":
            raise OSError("404 Client Error")
        assert revision == COMMIT or "config.json" in allow_patterns
        for file in served.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return served, snapshot


def assert_same_layer(name, folder):
    x = probe_inputs()[0]
    fetched, local = (moefuse.Layer.from_pretrained(model, layer=1) for model in (name, folder))
    assert torch.equal(fetched(x), local(x))


def test_only_the_layers_shards_are_downloaded(hub):
    served, snapshot = hub
    # This family's shared expert lies beside its block.
    build("granitemoeshared").save_pretrained(served, max_shard_size="50KB")
    assert_same_layer("owner/model", served)
    shards = json.loads((served / INDEX).read_text())["weight_map"]
    parts = ("model.layers.1.block_sparse_moe.", "model.layers.1.shared_mlp.")
    needed = {file for name, file in shards.items() if name.startswith(parts)}
    assert needed < set(shards.values())
    assert {file.name for file in snapshot.iterdir()} == {"config.json", INDEX, *needed}


def test_a_model_in_one_file(hub):
    build("mixtral").save_pretrained(hub[0])
    assert_same_layer("owner/model", hub[0])


def test_a_refusal_comes_before_any_weights(hub):
    served, snapshot = hub
    build("mixtral", hidden_act="tanh").save_pretrained(served)
    with pytest.raises(ValueError, match="tanh"):
        moefuse.Layer.from_pretrained("owner/model")
    assert [file.name for file in snapshot.iterdir()] == ["config.json"]


def test_modelopts_own_file_is_fetched_before_any_weights(hub):
    served, snapshot = hub
    build("mixtral").save_pretrained(served)
    (served / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_AWQ"}}')
    with pytest.raises(ValueError, match="NVFP4_AWQ"):
        moefuse.Layer.from_pretrained("owner/model")
    assert {file.name for file in snapshot.iterdir()} == {"config.json", "hf_quant_config.json"}


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "pickle"])
def test_an_adapter_on_the_block_is_refused_before_any_shard(hub, safe):
    served, snapshot = hub
    build("mixtral").save_pretrained(served)
    with_lora(build("mixtral"), **ON_EXPERTS).save_pretrained(served, safe_serialization=safe)
    with pytest.raises(ValueError, match=r"adapter_model\.\w+: expected an adapter that is merged"):
        moefuse.Layer.from_pretrained("owner/model")
    assert not (snapshot / "model.safetensors").exists()


def test_a_folder_wins_over_the_hub(hub, tmp_path):
    build("mixtral").save_pretrained(tmp_path / "owner/model")
    assert_same_layer("owner/model", tmp_path / "owner/model")
    assert not any(hub[1].iterdir())


def test_a_name_that_is_nowhere(hub):
    with pytest.raises(OSError, match=r"owner/other: .*no such folder, and from the hub: 404"):
        moefuse.Layer.from_pretrained("owner/other")
    with pytest.raises(OSError, match="expected a checkpoint folder, with"):
        moefuse.Layer.from_pretrained("./owner/other")
