"""SGLang's own models, built and loaded from a folder, with the plug-in on its entry point."""

import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_loader import get_model
from sglang.srt.plugins.hook_registry import HookRegistry

import small_checkpoints
from checkpoints import BOUND, swiglu, swigluoai, worst_error
from harness import DEVICE, FP8_BOUND, IS_OLD, as_rank, call, settings
from moefuse._engines.sglang import hooks

pytestmark = pytest.mark.usefixtures("engine")


def load(folder, load_format="auto"):
    return get_model(
        model_config=ModelConfig(str(folder)),
        load_config=LoadConfig(load_format=load_format),
        device_config=DeviceConfig(DEVICE.type),
    )


def run(model, x, ids, weights):
    return model.model.layers[0].mlp.experts(x, StandardTopKOutput(weights, ids, x))


def log_of(model, caplog):
    with caplog.at_level(logging.INFO, "moefuse"):
        hooks._after_load(None, SimpleNamespace(model=model))
    (record,) = (record for record in caplog.records if record.name == "moefuse")
    return record.levelname, record.getMessage()


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("qwen3_bf16", "auto"),
        ("qwen3_int4", "auto"),
        ("qwen3_int4", "triton"),
        ("gpt_oss", "auto"),
        # What each version picks for this model on Hopper.
        ("gpt_oss", "triton_kernel" if IS_OLD else "marlin"),
    ],
)
def test_meets_float64_also_after_an_update(name, backend, tmp_path):
    (first,) = small_checkpoints.write(tmp_path / "first", name, layers=1)
    (second,) = small_checkpoints.write(tmp_path / "second", name, layers=1, seed=1)
    activation, arguments = swigluoai if name == "gpt_oss" else swiglu, call(size=4)
    with settings(moe_runner_backend=backend):
        model = load(tmp_path / "first")
        assert worst_error(run(model, *arguments), first.expected(*arguments, activation)) < BOUND
        model.load_weights(load_file(tmp_path / "second" / "model.safetensors").items())
        assert worst_error(run(model, *arguments), second.expected(*arguments, activation)) < BOUND


def test_gpt_oss_in_uneven_shards_ignores_what_the_loader_leaves(tmp_path):
    """160 columns are 96 and 64. Memory that was released comes back holding anything."""
    (checkpoint,) = small_checkpoints.write(tmp_path, "gpt_oss", layers=1, width=160)
    arguments, total = call(), 0
    for rank in range(2):
        with settings(moe_runner_backend="marlin"), as_rank("tp", rank, 2):
            model = load(tmp_path)
            for parameter in model.model.layers[0].mlp.experts.parameters():
                parameter.data.view(torch.uint8).fill_(255)
            model.load_weights(load_file(tmp_path / "model.safetensors").items())
            total += run(model, *arguments).double()
    assert worst_error(total, checkpoint.expected(*arguments, swigluoai)) < BOUND


def test_deepseek_with_its_shared_expert_as_one_more(tmp_path):
    (routed,) = small_checkpoints.write(tmp_path, "deepseek_fp8", layers=1)
    x, ids, weights = call()
    # The top-k divides the shared expert's weight by the routed scale.
    last, share = torch.full_like(ids[:, :1], small_checkpoints.E), weights[:, :1] * 0 + 1 / 2.5
    with settings(enforce_shared_experts_fusion=True):
        result = run(load(tmp_path), x, torch.hstack([ids, last]), torch.hstack([weights, share]))
    shared = small_checkpoints.shared_expert(0).expected(x, last * 0, torch.ones_like(share))
    expected = 2.5 * routed.expected(x, ids, weights) + shared
    assert worst_error(result, expected) < FP8_BOUND


@pytest.mark.parametrize("name", ["qwen3_int4", "gpt_oss"])
def test_takes_dummy_weights(name, tmp_path):
    small_checkpoints.write(tmp_path, name, layers=1)
    assert run(load(tmp_path, "dummy"), *call()).isfinite().all()


def test_logs_what_it_runs(tmp_path, caplog):
    small_checkpoints.write(tmp_path, "qwen3_bf16", layers=2)
    line = "moefuse runs 2 of 2 MoE layers: bf16, experts alone."
    assert log_of(load(tmp_path), caplog) == ("INFO", line)
    assert hooks._LOAD in HookRegistry._patched


def test_warns_of_what_it_leaves(tmp_path, caplog):
    small_checkpoints.write(tmp_path, "qwen3_bf16", layers=2)
    with settings(enable_lora=True):
        model = load(tmp_path)
    line = "moefuse runs 0 of 2 MoE layers. SGLang runs 2: LoRA on experts."
    assert log_of(model, caplog) == ("WARNING", line)


def test_warns_of_a_model_that_passes_it_by(caplog):
    level, line = log_of(torch.nn.Linear(1, 1), caplog)
    assert level == "WARNING"
    assert line.startswith("moefuse runs nothing")


def test_warns_of_a_version_with_other_hooks(monkeypatch, caplog):
    monkeypatch.setattr(hooks._BUILD, lambda settings: None)
    monkeypatch.setattr(HookRegistry, "register", pytest.fail)
    hooks.install()
    assert "moefuse runs nothing" in caplog.text
    assert "_initialize_model" in caplog.text


@pytest.mark.parametrize(("version", "hooked"), [("1.0.2", 0), ("1.0.1.post1", 2)])
def test_stays_out_of_other_releases(version, hooked, monkeypatch, caplog):
    targets = []
    monkeypatch.setattr(hooks, "__version__", version)
    monkeypatch.setattr(HookRegistry, "register", lambda target, *_: targets.append(target))
    hooks.install()
    assert len(targets) == hooked
    assert (f"moefuse runs nothing: SGLang {version} is not" in caplog.text) == (not hooked)


def test_imports_nothing_heavy_without_the_variable():
    program = (
        "import sys; from importlib.metadata import entry_points;"
        "entry_points(group='sglang.srt.plugins')['moefuse'].load()();"
        "assert not {'sglang', 'torch', 'tvm_ffi'} & set(sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "MOEFUSE_ENABLE"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
