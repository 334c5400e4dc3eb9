"""What stays on vLLM's own code, and the log line that says so."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import vllm
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.utils import initialize_model

import checkpoints
from harness import IS_OLD, building, configure, join_alone, logged
from models import Model
from moefuse._engines import Declined, support
from moefuse._engines.vllm import formats, hooks, register
from moefuse._engines.vllm.method import FusedMethod
from moefuse._engines.weights import Recipe


def build(folder, model=None, options=None, overrides=None, change=None, **arguments):
    """With no weights, since vLLM's own kernels cannot run here. It picks none of them either."""
    join_alone()
    model = model or Model()
    config = configure(model.save(folder, **(overrides or {})), **arguments)
    if change:
        change(config)
    with building(model.family, config, options):
        torch.set_default_dtype(torch.bfloat16)
        return formats.method_without_back_end(lambda: initialize_model(config))


def reason_for(*arguments, **keywords):
    built = build(*arguments, **keywords)
    assert not any(
        isinstance(getattr(m, "quant_method", None), FusedMethod) for m in built.modules()
    )
    return hooks.report(built).removeprefix("moefuse runs 0 of 1 MoE layers. vLLM runs 1: ")[:-1]


class Special(RoutedExperts):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "relu2"}, "the activation relu2"),
        (
            {"swiglu_alpha": 2.0},
            "the activation silu with (limit, alpha, beta) = (None, 2.0, None)",
        ),
        ({"routed_experts_cls": Special}, "the model's own Special"),
        ({"num_experts": 64, "top_k": 33}, "more than 32 experts for each token"),
        ({"hidden_size": 80}, "a hidden width that is no multiple of 32"),
    ],
)
def test_what_a_model_asks(tmp_path, options, reason):
    assert reason_for(tmp_path, options=options) == reason


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"enable_lora": True}, "LoRA on experts"),
        ({"cpu_offload_gb": 1}, "weights offloaded to the CPU"),
        ({"load_format": "modelexpress"}, "the load format modelexpress"),
    ],
)
def test_what_an_operator_asks(tmp_path, arguments, reason):
    assert reason_for(tmp_path, **arguments) == reason


def test_deepep(tmp_path):
    def change(config):
        config.parallel_config.all2all_backend = "deepep_high_throughput"

    reason = reason_for(tmp_path, options={"dp_size": 2}, change=change)
    assert reason == "the all-to-all back end deepep_high_throughput"


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        ({"num_bits": 8, "symmetric": False}, "int8 weights with zero points"),
        ({"group_size": 256}, "scale blocks of 1 x 256"),
    ],
)
def test_formats(tmp_path, weights, reason):
    config = copy.deepcopy(checkpoints.CONFIGS["int4"]) | {"ignore": ["re:.*(_attn|gate$|head).*"]}
    config["config_groups"]["g"]["weights"] |= weights
    model = Model(hidden=256, width=256)
    assert reason_for(tmp_path, model, overrides={"quantization_config": config}) == reason


def test_another_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    with pytest.raises(Declined, match=r"a GPU of compute capability 7\.5"):
        support.require_support(Recipe("bf16"), "cuda", 8, 2, 128)


def test_layers_of_two_kinds(tmp_path):
    model = Model(kind="fp8", layers=3)
    config = model.config()["quantization_config"]
    config["ignored_layers"].append("model.layers.0.mlp.experts")
    assert hooks.report(build(tmp_path, model, overrides={"quantization_config": config})) == (
        "moefuse runs 3 of 3 MoE layers: fp8, gate, top-k and experts (2); "
        "bf16, gate, top-k and experts (1)."
    )


def test_a_class_that_passes_the_hook_by(tmp_path):
    register()

    class Apart(RoutedExperts):
        _get_quant_method = RoutedExperts._get_quant_method.__wrapped__

    assert reason_for(tmp_path, options={"routed_experts_cls": Apart}) == "the model's own Apart"


def test_a_models_own_runner_keeps_its_routing(tmp_path):
    class Latent(MoERunner):
        pass

    line = hooks.report(build(tmp_path, options={"runner_cls": Latent}))
    assert line.endswith("bf16, experts alone, for the model's own Latent.")


def test_a_model_that_has_none_of_vllms_moe_layers(tmp_path):
    line = hooks.report(build(tmp_path, Model("deepseek"), overrides={"first_k_dense_replace": 1}))
    assert line == "moefuse runs nothing: this model has no layer built on vLLM's MoE classes."


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (vllm, "__version__", "0.37.0", "is not 0.26 or 0.36, whose hooks it knows"),
        (MoERunner, "_forward_impl", lambda self, x: x, "has another MoERunner._forward_impl"),
    ],
)
def test_a_vllm_whose_hooks_differ(monkeypatch, owner, name, value, reason):
    monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(hooks, "install", pytest.fail)
    with logged() as lines:
        register()
    assert lines == [f"moefuse runs nothing: vLLM {vllm.__version__} {reason}."]


@pytest.mark.skipif(not IS_OLD, reason="no vLLM is involved, so once is enough")
def test_without_the_variable_nothing_heavy_is_imported():
    code = """
import sys
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["moefuse"].load()()
assert not {"torch", "tvm_ffi", "vllm", "moefuse._native"} & set(sys.modules)
"""
    environment = {name: value for name, value in os.environ.items() if name != "MOEFUSE_ENABLE"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
