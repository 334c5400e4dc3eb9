"""What a model or an operator can ask of a layer that moefuse runs."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as functional
from vllm import envs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

import checkpoints
from checkpoints import BOUND, worst_error
from harness import IS_OLD, choice, expected, load, tokens
from models import Model

MODEL = Model(experts=16, top_k=4)
BIAS = MODEL.block().bias
X = tokens(MODEL)
LOGITS = X.float() @ MODEL.block().gate.float().T
only_new = pytest.mark.skipif(IS_OLD, reason="vLLM 0.26 lacks it")


@pytest.fixture(autouse=True)
def eager():
    """vLLM's top-k for groups is compiled."""
    with torch.compiler.set_stance("force_eager"):
        yield


def clamped(gate, up, alpha=1.0, beta=0.0):
    gate = gate.clamp(max=0.5)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-0.5, 0.5) + beta)


ACTIVATIONS = [
    ({"activation": "gelu"}, lambda gate, up: functional.gelu(gate) * up),
    ({"activation": "gelu_tanh"}, lambda gate, up: functional.gelu(gate, approximate="tanh") * up),
    ({"swiglu_limit": 0.5}, clamped),
    (
        {
            "activation": "swigluoai_uninterleave",
            **{"swiglu_limit": 0.5, "swiglu_alpha": 3.0, "swiglu_beta": 1.0},
        },
        lambda gate, up: clamped(gate, up, 3.0, 1.0),
    ),
    (
        {"activation": "swiglustep", "swiglu_limit": 0.5},
        lambda gate, up: functional.silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5),
    ),
    pytest.param(
        {"activation": "situ", "activation_situ_beta": 0.5, "activation_situ_linear_beta": 2.0},
        lambda gate, up: 0.5 * (gate / 0.5).tanh() * gate.sigmoid() * 2 * (up / 2).tanh(),
        marks=only_new,
    ),
]


@pytest.mark.parametrize(("options", "formula"), ACTIVATIONS)
def test_activations(tmp_path, options, formula):
    actual = load(MODEL, tmp_path, options)(X)
    assert worst_error(actual, expected(MODEL, X, activation=formula)) < BOUND


@pytest.mark.skipif(IS_OLD, reason="vLLM 0.26 refuses them on a CPU")
def test_experts_with_no_gate(tmp_path):
    names = "up_proj", "down_proj", None
    options = {"activation": "relu2_no_mul", "ckpt_names": names}
    loaded, experts = load(MODEL, tmp_path, options, load_format="dummy"), MODEL.block().experts
    loaded.block.gate.weight.data.copy_(MODEL.block().gate)
    loaded.runner.routed_experts.w13_weight.data.copy_(experts.up)
    loaded.runner.routed_experts.w2_weight.data.copy_(experts.down)
    squared = expected(MODEL, X, activation=lambda gate, up: up.relu() ** 2)
    assert worst_error(loaded(X), squared) < BOUND


@pytest.mark.skipif(IS_OLD, reason="vLLM 0.26 refuses them on a CPU")
@pytest.mark.parametrize("kind", ["modelopt_nvfp4", "nvfp4", "zero_points"])
def test_quantised_experts_with_no_gate(tmp_path, kind):
    model = replace(MODEL, kind=kind)
    options = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
    loaded = load(model, tmp_path, options, load_format="dummy")
    layer = loaded.runner.routed_experts
    loaded.block.gate.weight.data.copy_(model.block().gate)
    for name, tensor in model.block().experts.tensors.items():
        expert, projection, part = name.split(".")
        if projection != "gate_proj":
            prefix, shard = ("w2", "w2") if projection == "down_proj" else ("w13", "w1")
            parameter = getattr(layer, f"{prefix}_{part}")
            parameter.weight_loader(parameter, tensor, f"{prefix}_{part}", shard, int(expert))
    squared = expected(model, X, activation=lambda gate, up: up.relu() ** 2)
    assert worst_error(loaded(X), squared) < BOUND


def test_weights_on_the_input(tmp_path):
    actual = load(MODEL, tmp_path, {"apply_router_weight_on_input": True})(X)
    assert worst_error(actual, expected(MODEL, X, weight_on_input=True)) < BOUND


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
ROUTINGS = [
    {"renormalize": False},
    {"scoring_func": "sigmoid"},
    {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 2.0},
    {"e_score_correction_bias": BIAS, "renormalize": False, "routed_scaling_factor": 2.0},
    {**GROUPS, "renormalize": False, "routed_scaling_factor": 16.0},
    {**GROUPS, "scoring_func": "sigmoid", "e_score_correction_bias": BIAS},
]


def vllms_choice(renormalize=True, use_grouped_topk=False, **options):
    """Its Python for groups, which with one group is the formula of its other routers."""
    options = {"num_expert_group": 1, "topk_group": 1, **options}
    weights, ids = grouped_topk(X, LOGITS, MODEL.top_k, renormalize, **options)
    return ids, weights


@pytest.mark.parametrize("options", ROUTINGS)
def test_routing_is_vllms(tmp_path, options):
    loaded = load(MODEL, tmp_path, options)
    assert loaded.line.endswith("gate, top-k and experts.")
    reference = MODEL.block().experts.expected(X, *vllms_choice(**options))
    assert worst_error(loaded(X), reference) < BOUND


def test_routing_by_the_root_of_softplus(tmp_path):
    options = {"scoring_func": "sqrtsoftplus", "e_score_correction_bias": BIAS}
    scores = functional.softplus(LOGITS).sqrt()
    ids = (scores + BIAS).topk(MODEL.top_k).indices
    weights = functional.normalize(scores.gather(1, ids), p=1)
    actual = load(MODEL, tmp_path, options)(X)
    assert worst_error(actual, MODEL.block().experts.expected(X, ids, weights)) < BOUND


def test_a_scale_on_the_output_is_applied_once(tmp_path):
    if IS_OLD:
        options = {"apply_routed_scale_to_output": True}
    else:
        from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode

        options = {"routed_scale_mode": RoutedScaleMode.OUTPUT_FP16_GUARD}
    model = replace(MODEL, family="deepseek")
    assert worst_error(load(model, tmp_path, options)(X), expected(model, X)) < BOUND


def test_a_models_own_routing_leaves_the_experts_alone(tmp_path):
    ids, weights = torch.randint(MODEL.experts, (len(X), 4)), torch.rand(len(X), 4)
    loaded = load(MODEL, tmp_path, {"custom_routing_function": lambda **given: (weights, ids)})
    assert loaded.line.endswith("bf16, experts alone, for routing by CustomRoutingRouter.")
    assert worst_error(loaded(X), MODEL.block().experts.expected(X, ids, weights)) < BOUND


@pytest.mark.parametrize("kind", ["bf16", "zero_points", "modelopt_nvfp4"])
def test_a_load_balancer_moves_weights_in_place(tmp_path, monkeypatch, kind):
    model, options = replace(MODEL, kind=kind), {**GROUPS, "enable_eplb": True}
    loaded = load(model, tmp_path, options)
    assert loaded.line.endswith("experts alone, for load balancing.")
    # On a GPU, a Triton kernel does this.
    places, router = torch.arange(MODEL.experts), loaded.runner.router
    monkeypatch.setattr(router, "_validate_eplb_state", lambda: None)
    monkeypatch.setattr(router, "_apply_eplb_mapping", lambda ids: places[ids])

    before = loaded(X)
    logits = functional.linear(X, MODEL.block().gate)
    weights, ids = grouped_topk(X, logits, MODEL.top_k, True, 4, 2)
    assert worst_error(before, model.block().experts.expected(X, ids, weights)) < BOUND
    places = places.roll(-1)
    for rows in loaded.runner.get_expert_weights():
        rows.data.copy_(rows.roll(1, 0))
    assert torch.equal(loaded(X), before)


def test_a_gate_that_is_replaced_after_loading_is_called(tmp_path):
    """As LoRA on the gate alone does."""

    class Negated(torch.nn.Module):
        def forward(self, x):
            return -LOGITS, None

    loaded = load(MODEL, tmp_path)
    loaded(X)
    loaded.runner.gate = Negated()
    top = (-LOGITS).topk(MODEL.top_k)
    reference = MODEL.block().experts.expected(X, top.indices, top.values.softmax(-1))
    assert worst_error(loaded(X), reference) < BOUND


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "deepseek"])
def test_captured_routing_is_what_ran(tmp_path, family):
    model = replace(MODEL, family=family)
    loaded, captured = load(model, tmp_path), []
    plain = loaded(X)
    loaded.runner.router.set_capture_fn(captured.append)
    assert torch.equal(loaded(X), plain)
    assert [ids.tolist() for ids in captured] == [choice(model, X)[0].tolist()]


def test_shared_experts_are_called_as_vllm_calls_them(tmp_path):
    """On a GPU, the order of these calls is what joins the side stream."""
    loaded = load(replace(MODEL, family="deepseek"), tmp_path)
    runner, real, orders = loaded.runner, loaded.runner.shared_experts, []
    for forward in (type(runner)._forward_impl, type(runner)._forward_impl.__wrapped__):
        runner._modules["_shared_experts"] = shared = Mock(spec=dir(real))
        with set_forward_context(None, loaded.config):
            forward(runner, X, X, X)
        orders.append(shared.mock_calls)
    assert orders[0] == orders[1]
    assert len(orders[0]) == 3


def test_a_model_in_float16(tmp_path):
    loaded = load(MODEL, tmp_path, dtype="float16")
    assert loaded.line.endswith("fp16, gate, top-k and experts.")
    assert worst_error(loaded(X.half()), expected(MODEL, X)) < BOUND


def test_rows_that_pad_a_graphs_batch_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    loaded, is_padding = load(MODEL, tmp_path), torch.arange(len(X)) >= 9
    actual = loaded(X.masked_fill(is_padding[:, None], torch.nan), is_padding=is_padding)
    assert torch.equal(actual, loaded(X).masked_fill(is_padding[:, None], 0))


def test_a_token_has_the_same_bits_alone(tmp_path):
    loaded = load(MODEL, tmp_path)
    assert torch.equal(torch.cat([loaded(row[None]) for row in X]), loaded(X))


def own_routing(**given):
    ids, weights = choice(MODEL, X)
    return weights.float(), ids.contiguous()


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3", {}), ("mixtral", {}), ("qwen3", {"custom_routing_function": own_routing})],
    ids=["gate", "logits", "experts_alone"],
)
def test_a_long_batch_has_the_same_bits_in_parts(tmp_path, monkeypatch, family, options):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    loaded, captured = load(replace(MODEL, family=family), tmp_path, options), []
    loaded.runner.router.set_capture_fn(captured.append)
    is_padding = torch.arange(len(X)) >= 10
    whole = loaded(X, is_padding=is_padding)
    loaded.runner.routed_experts.quant_method.longest_part = 5
    assert torch.equal(loaded(X, is_padding=is_padding), whole)
    assert torch.equal(*captured)


def test_the_result_is_no_alias_of_the_input(tmp_path):
    x = X.clone()
    assert load(MODEL, tmp_path)(x).data_ptr() != x.data_ptr()
    assert torch.equal(x, X)


def test_fp8_that_is_made_while_loading(tmp_path):
    loaded = load(
        MODEL, tmp_path, quantization="online", quantization_config={"moe": "fp8_per_block"}
    )
    assert loaded.line.endswith("fp8, gate, top-k and experts.")
    for model in (MODEL, replace(MODEL, seed=1)):
        held = loaded.runner.routed_experts
        gate_up = held.w13_weight.double() * held.w13_weight_scale_inv.repeat_interleave(128, 1)
        down = held.w2_weight.double() * held.w2_weight_scale_inv
        assert worst_error(down, model.block().experts.down) < 0.05
        quantised = checkpoints.Checkpoint({}, *gate_up.chunk(2, 1), down)
        assert worst_error(loaded(X), quantised.expected(X, *choice(model, X))) < BOUND
        loaded.reload(replace(MODEL, seed=1).tensors())


def test_compiled_models_are_cached_apart_from_stocks(tmp_path):
    load(MODEL, tmp_path)
    assert "MOEFUSE_ENABLE" in envs.compile_factors()
