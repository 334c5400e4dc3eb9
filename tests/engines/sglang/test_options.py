"""What a model can ask of a layer: moefuse computes it, or leaves the layer to SGLang."""

import dataclasses

import pytest
import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from torch.nn.functional import gelu, silu

import checkpoints
from checkpoints import BOUND, CONFIGS, swigluoai, worst_error
from harness import (
    DEVICE,
    IS_OLD,
    WIDTH,
    Block,
    E,
    H,
    K,
    as_rank,
    call,
    loaded,
    offered,
    running,
    settings,
    varied,
)

pytestmark = pytest.mark.usefixtures("engine")
only_new = pytest.mark.skipif(IS_OLD, reason="0.5.17 lacks it")
only_old = pytest.mark.skipif(not IS_OLD, reason="1.0.1 lacks it")


@pytest.fixture(scope="module")
def checkpoint():
    return checkpoints.make("bf16", E, H, WIDTH)


def situ(gate, up):
    return 3 * (gate / 3).tanh() * gate.sigmoid() * 5 * (up / 5).tanh()


# A layer's options, and the keywords and factor of the result in float64.
OPTIONS = {
    "routed_scale": ({"routed_scaling_factor": 2.5}, {}, 2.5),
    "weight_on_input": ({"apply_router_weight_on_input": True}, {"weight_on_input": True}, 1),
    "gelu": ({"activation": "gelu"}, {"activation": lambda gate, up: gelu(gate) * up}, 1),
    "clamp_before": (
        {"swiglu_limit": 10},
        {"activation": lambda gate, up: silu(gate.clamp(max=10)) * up.clamp(-10, 10)},
        1,
    ),
    "clamp_after": (
        {"gemm1_clamp_limit": 1.0},
        {"activation": lambda gate, up: silu(gate).clamp(max=1) * up.clamp(-1, 1)},
        1,
    ),
    "minimax": (
        {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "gate_up_interleaved": False},
        {"activation": swigluoai},
        1,
    ),
    "situ": (
        {"activation": "situ", "gemm1_alpha": 3.0, "gemm1_clamp_limit": 5.0},
        {"activation": situ},
        1,
    ),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_option_meets_float64(name, checkpoint):
    (options, keywords, factor), arguments = OPTIONS[name], call(size=8)
    result = running(None, checkpoint, **options)(*arguments)
    assert worst_error(result, factor * checkpoint.expected(*arguments, **keywords)) < BOUND


@pytest.mark.skipif(DEVICE.type != "cuda", reason="SGLang's own experts need a GPU")
@pytest.mark.parametrize("name", OPTIONS)
def test_option_means_the_same_to_sglang(name, checkpoint):
    (options, keywords, factor), arguments = OPTIONS[name], call(size=8)
    expected = factor * checkpoint.expected(*arguments, **keywords)
    stock = loaded(Block(None, **options), checkpoint.tensors)
    assert worst_error(stock(*arguments), expected) < 2 * BOUND


@only_new
@pytest.mark.parametrize(
    ("name", "function"),
    [("gelu_tanh", lambda gate: gelu(gate, approximate="tanh")), ("silu_rounded", silu)],
)
def test_newer_activation(name, function, checkpoint):
    block, arguments = running(None, checkpoint, activation=name), call()
    expected = checkpoint.expected(*arguments, lambda gate, up: function(gate) * up)
    assert worst_error(block(*arguments), expected) < BOUND


def test_experts_without_a_gate(checkpoint):
    tensors = {name: value for name, value in checkpoint.tensors.items() if "gate" not in name}
    options, arguments = {"activation": "relu2", "is_gated": False}, call()
    block = running(None, dataclasses.replace(checkpoint, tensors=tensors), **options)
    expected = checkpoint.expected(*arguments, lambda _, up: up.relu() ** 2)
    assert worst_error(block(*arguments), expected) < BOUND


def test_a_scale_that_the_top_k_applied_is_not_applied_again(checkpoint):
    block, arguments = Block(None, routed_scaling_factor=2.5), call()
    block.experts.should_fuse_routed_scaling_factor_in_topk = True
    loaded(offered(block), checkpoint.tensors)
    assert worst_error(block(*arguments), checkpoint.expected(*arguments)) < BOUND


def test_shared_expert_as_one_more_on_each_rank():
    checkpoint, (x, ids, weights) = checkpoints.make("bf16", E + 1, H, WIDTH), call()
    # The top-k gives each of the two ranks half of it.
    ids, weights = torch.nn.functional.pad(ids, (0, 1), value=E), weights[:, [0, 1, 1]]
    options, total = {"num_experts": E + 1, "top_k": K + 1, "num_fused_shared_experts": 1}, 0
    for rank in range(2):
        with as_rank("ep", rank, 2):
            shares = weights * weights.new_tensor([1, 1, 0.5])
            total += running(None, checkpoint, **options)(x, ids, shares).double()
    assert worst_error(total, checkpoint.expected(x, ids, weights)) < BOUND


def test_padding_rows_are_zeros_and_x_is_kept(checkpoint):
    block, (x, ids, weights) = running(None, checkpoint), call()
    whole = block(x, ids, weights)
    x[5:], ids[5:] = torch.nan, -1
    kept = x[:5].clone()
    result = block(x, ids, weights)
    assert torch.equal(result[:5], whole[:5])
    assert not result[5:].any()
    assert torch.equal(x[:5], kept)


def test_takes_what_any_top_k_gives(checkpoint):
    block, (x, ids, weights) = running(None, checkpoint), call()
    assert block(x[:0], ids[:0], weights[:0]).shape == (0, H)
    # Llama 4's routing weights have the dtype of x.
    arguments = x, ids.long(), weights.bfloat16()
    assert worst_error(block(*arguments), checkpoint.expected(*arguments)) < BOUND


def test_traces_without_a_break(checkpoint):
    from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    block, (x, ids, weights) = running(None, checkpoint), call()
    compiled = torch.compile(block.experts.run_moe_core, backend="aot_eager", fullgraph=True)
    result = compiled(StandardDispatchOutput(x, None, StandardTopKOutput(weights, ids, x)))
    assert torch.equal(result.hidden_states, block(x, ids, weights))


@only_old
def test_triton_kernel_layouts_get_a_plain_top_k(checkpoint):
    with settings(moe_runner_backend="triton_kernel"):
        block = Block(None)
        block.topk = TopK(K)
        loaded(offered(block), checkpoint.tensors)
        x, _, _ = call()
        choice = block.topk.forward_cuda(x, x[:, :E].float()) if x.is_cuda else None
    assert block.topk.topk_config.output_format.name == "STANDARD"
    arguments = (x, choice.topk_ids, choice.topk_weights) if choice else call()
    assert worst_error(block(*arguments), checkpoint.expected(*arguments)) < BOUND


def reason(block, **keywords):
    """Why the layer is left to SGLang, which must find it as it made it."""

    def state():
        places = [(parameter.data_ptr(), parameter.stride()) for parameter in block.parameters()]
        return places, set(vars(block.experts.quant_method))

    before = state()
    offered(block, **keywords)
    assert state() == before
    return block.experts.moefuse


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"enable_lora": True}, "LoRA on experts"),
        ({"enable_lora": True, "lora_target_modules": ["all"]}, "LoRA on experts"),
        ({"enable_lora": True, "lora_target_modules": ["up_proj", "down_proj"]}, "LoRA on experts"),
        ({"moe_a2a_backend": "deepep"}, "--moe-a2a-backend deepep"),
        ({"moe_runner_backend": "flashinfer_trtllm"}, "--moe-runner-backend flashinfer_trtllm"),
        ({"cpu_offload_gb": 1}, "weights offloaded to the host"),
        ({"offload_group_size": 2}, "weights offloaded to the host"),
        ({"dwdp_size": 2}, "weights fetched from other ranks (--dwdp-size)"),
        ({"elastic_ep_backend": "mooncake"}, "elastic expert parallelism"),
        pytest.param(
            {"enable_cp_tp_group_sharing": True},
            "context parallelism on the tensor-parallel group",
            marks=only_new,
        ),
    ],
)
def test_declines_a_server_flag(flags, expected):
    block = Block(None)
    with settings(**flags):
        assert reason(block) == expected


@pytest.mark.parametrize(
    "flags",
    [
        {"enable_lora": True, "lora_target_modules": ["q_proj", "o_proj"]},
        {"enable_eplb": True},
        {"enable_memory_saver": True},
        {"moe_runner_backend": "deep_gemm"},
    ],
)
def test_runs_under_a_server_flag(flags, checkpoint):
    with settings(**flags):
        block, arguments = running(None, checkpoint), call()
        assert worst_error(block(*arguments), checkpoint.expected(*arguments)) < BOUND


class OwnLayer(FusedMoE):
    pass


@pytest.mark.parametrize(
    ("quantisation", "options", "expected"),
    [
        (None, {"no_combine": True, "inplace": False}, "the layer option no_combine"),
        (None, {"is_gated": False}, "the activation silu without a gate"),
        (None, {"gemm1_alpha": 1.7}, "the activation silu with these limits"),
        (None, {"kind": OwnLayer}, "the layer class OwnLayer"),
        (None, {"hidden": 48}, "a hidden width that is no multiple of 32"),
        (
            None,
            {"apply_router_weight_on_input": True, "with_bias": True},
            "routing weights on the input of experts with biases",
        ),
        (
            {
                "quant_method": "blockwise_int8",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
            },
            {},
            "the format of BlockInt8MoEMethod",
        ),
        ({**CONFIGS["fp8"], "weight_block_size": [256, 256]}, {}, "scale blocks of 256 x 256"),
        pytest.param(
            varied("int4", group_size=64),
            {"width": 96},
            "int4 experts whose width on a rank is no multiple of 64",
            marks=pytest.mark.skipif(not IS_OLD, reason="1.0.1 refuses it"),
        ),
        (varied("w8a16", symmetric=False), {}, "int8 weights with zero points"),
        (varied("int4", actorder="group"), {}, "int4 weights whose groups are reordered"),
        ({**CONFIGS["awq"], "version": "GEMV"}, {}, "the AWQ layout gemv"),
    ],
)
def test_declines_a_layer(quantisation, options, expected):
    assert reason(Block(quantisation, **options)) == expected


def test_declines_weights_that_an_engine_has_repacked():
    assert reason(Block(None), load_format="sharded_state") == "--load-format sharded_state"


@only_old
def test_declines_to_balance_transposed_weights():
    with settings(enable_eplb=True, moe_runner_backend="triton_kernel"):
        block = Block(None)
        block.topk = TopK(K)
        assert reason(block).startswith("load balancing")


@pytest.mark.parametrize("kind", ["int4", "awq"])
def test_a_load_balancer_moves_repacked_experts(kind):
    checkpoint, (x, ids, weights) = checkpoints.make(kind, E, H, WIDTH), call()
    with settings(enable_eplb=True):
        block = offered(Block(CONFIGS[kind]))
    loaded(block, checkpoint.tensors)
    for parameter in block.experts.parameters():
        assert parameter.is_contiguous()
        parameter.data.copy_(parameter.roll(1, 0))
    moved = block(x, (ids + 1) % E, weights)
    assert worst_error(moved, checkpoint.expected(x, ids, weights)) < BOUND


def test_declines_padding_that_sleep_would_lose():
    with settings(enable_memory_saver=True):
        assert reason(Block(None, width=40)).startswith("--enable-memory-saver")


def test_declines_a_model_that_replaced_the_kernel():
    block = Block(None)
    block.experts.quant_method.apply = print
    assert reason(block) == "the model's own kernels"
