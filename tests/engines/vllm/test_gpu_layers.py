"""The layers of test_formats.py and test_features.py on a GPU, where vLLM has its own routers."""

from dataclasses import replace

import pytest
import torch

from checkpoints import BOUND, worst_error
from harness import DEVICE, as_rank, expected, join_alone, load, tokens
from test_features import BIAS, LOGITS, MODEL, ROUTINGS, X
from test_formats import CASES, check_fp8_activations
from test_other_writers import OTHERS

pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU and the whole of vLLM")

MODELS = {name: model for name, (model, _) in CASES.items()}
MODELS |= {name: OTHERS[name][0] for name in ("gptq", "mxfp8")}
# Rounding activations to FP8 costs about half of this.
FP8_BOUND = 0.1


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_meet_float64_before_and_after_a_reload(tmp_path, name):
    join_alone()
    model = MODELS[name]
    x, other = tokens(model), replace(model, seed=1)
    parallel = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    parallel["enable_expert_parallel"] = name in ("mixtral", "deepseek", "fp8_channel")
    before = after = 0
    for rank in range(2):
        with as_rank(rank, 2):
            loaded = load(model, tmp_path, **parallel)
            before += loaded(x).float()
            loaded.reload(other.tensors())
            after += loaded(x).float()
    bound = FP8_BOUND if "fp8" in name else BOUND
    assert worst_error(before, expected(model, x)) < bound
    assert worst_error(after, expected(other, x)) < bound


@pytest.mark.parametrize(
    "options", [*ROUTINGS, {"scoring_func": "sqrtsoftplus", "e_score_correction_bias": BIAS}]
)
def test_routing_is_that_of_vllms_kernels(tmp_path, options):
    options = {key: BIAS.to(DEVICE) if value is BIAS else value for key, value in options.items()}
    loaded = load(MODEL, tmp_path, options)
    assert loaded.line.endswith("gate, top-k and experts.")
    with torch.compiler.set_stance("force_eager"):
        weights, ids = loaded.runner.router.select_experts(X.to(DEVICE), LOGITS.to(DEVICE))
    assert worst_error(loaded(X), MODEL.block().experts.expected(X, ids, weights)) < BOUND


def test_the_variable_gives_mxfp4_fp8_activations_on_hopper(tmp_path, monkeypatch):
    check_fp8_activations(tmp_path, monkeypatch, "gpt_oss")


def test_a_declined_layer_runs_on_vllms_kernels(tmp_path):
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cuda", 0))
    loaded = load(MODEL, tmp_path, {"swiglu_alpha": 2.0}, moe_backend="triton")
    assert loaded.line.startswith("moefuse runs 0 of 1 MoE layers. vLLM runs 1: the activation")
    assert worst_error(loaded(X), expected(MODEL, X, rounded=True)) < 2 * BOUND


def test_a_layer_is_one_launch(tmp_path):
    loaded, x = load(MODEL, tmp_path), X.to(DEVICE)
    loaded(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        loaded(x)
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    # The harness copies the result to the host.
    (launch,) = (name for name in names if "DtoH" not in name)
    assert "moefuse" in launch
