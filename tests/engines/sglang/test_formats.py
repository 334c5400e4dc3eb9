"""SGLang's layer and weight loader, in each format, against float64."""

import dataclasses

import pytest
import torch

import checkpoints
from checkpoints import BOUND, CONFIGS, PROJECTIONS, worst_error
from harness import (
    DEVICE,
    FP8_BOUND,
    IS_OLD,
    WIDTH,
    E,
    H,
    as_rank,
    call,
    loaded,
    running,
    settings,
    varied,
)

pytestmark = pytest.mark.usefixtures("engine")


def renamed(checkpoint, change):
    """`change(suffix, tensor)` gives a matrix's new tensors by their suffixes."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        matrix, suffix = name.rsplit(".", 1)
        tensors |= {f"{matrix}.{new}": value for new, value in change(suffix, tensor).items()}
    return dataclasses.replace(checkpoint, tensors=tensors)


def as_gptq(suffix, tensor):
    names = {"weight_packed": "qweight", "weight_scale": "scales"}
    return {names[suffix]: tensor.T.contiguous()} if suffix in names else {}


def as_deepseek_fp4(suffix, tensor):
    if suffix == "weight_packed":
        return {"weight": tensor.view(torch.int8)}
    return {"weight_scale_inv": tensor.view(torch.float8_e8m0fnu)}


def as_mxfp8(suffix, tensor):
    if suffix == "weight_scale":
        return {"weight_scale_inv": tensor}
    codes = torch.stack([tensor & 15, tensor >> 4], -1).flatten(1)
    return {"weight": checkpoints.E2M1[codes.long()].to(torch.float8_e4m3fn)}


def as_compressed_blocks(suffix, tensor):
    return {suffix.removesuffix("_inv"): tensor}


def with_input_scales(suffix, tensor):
    return {suffix: tensor, "input_scale": torch.tensor(0.02)}


GPTQ = {"quant_method": "gptq_marlin", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
MODELOPT_NVFP4 = {**CONFIGS["modelopt_nvfp4"], "quant_method": "modelopt_fp4", "ignore": []}
# A `quantization_config`, the kind of checkpoint, and how its tensors are renamed.
FORMATS = {
    **{kind: (config, kind, None) for kind, config in CONFIGS.items()},
    "compressed_blocks": (
        varied("fp8_channel", strategy="block", block_structure=[128, 128]),
        "fp8",
        as_compressed_blocks,
    ),
    "compressed_tensor": (
        varied("fp8_channel", {"strategy": "tensor", "dynamic": False}, strategy="tensor"),
        "fp8_tensor",
        with_input_scales,
    ),
    "modelopt": (
        {"quant_method": "modelopt_fp8", "quant_algo": "FP8"},
        "fp8_tensor",
        with_input_scales,
    ),
    "w8a8_fp8": ({"quant_method": "w8a8_fp8"}, "fp8_channel", None),
    "mxfp8": ({"quant_method": "mxfp8", "activation_scheme": "dynamic"}, "mxfp4", as_mxfp8),
    "gptq": (GPTQ, "int4", as_gptq),
    "gptq_int8": ({**GPTQ, "bits": 8}, "w8a16", as_gptq),
    # What the server makes of each of these configs.
    "w8a8": ({"quant_method": "w8a8_int8"}, "w8a8", None),
    "modelopt_nvfp4": (MODELOPT_NVFP4, "modelopt_nvfp4", None),
}
if IS_OLD:
    # It takes compressed-tensors' NVFP4 only on Blackwell.
    del FORMATS["nvfp4"]
# Its model has a loader of its own, which test_models.py runs.
del FORMATS["gpt_oss"]


def make(name, width=WIDTH, seed=0):
    config, kind, change = FORMATS[name]
    checkpoint = checkpoints.make(kind, E, H, width, seed)
    return config, renamed(checkpoint, change) if change else checkpoint


def bound(name):
    return FP8_BOUND if FORMATS[name][1].startswith("fp8") else BOUND


def addresses(block):
    return {name: parameter.data_ptr() for name, parameter in block.named_parameters()}


@pytest.mark.parametrize("name", FORMATS)
def test_meets_float64_before_and_after_reloads(name):
    config, first = make(name)
    block, arguments = running(config, first), call()
    assert worst_error(block(*arguments), first.expected(*arguments)) < bound(name)
    before = addresses(block)

    # An update from disk ends with post-processing.
    _, second = make(name, seed=1)
    loaded(block, second.tensors)
    assert worst_error(block(*arguments), second.expected(*arguments)) < bound(name)

    # One from a trainer's tensors need not.
    block.load_weights(first.tensors.items())
    assert worst_error(block(*arguments), first.expected(*arguments)) < bound(name)
    # Captured graphs hold these.
    assert addresses(block) == before


@pytest.mark.parametrize("name", ["bf16", "fp8", "mxfp4", "int4"])
def test_reads_the_engines_own_parameters(name):
    block, arguments = running(*make(name)), call()
    assert block(*arguments).any()
    for attribute, parameter in block.experts.named_parameters():
        if attribute.startswith("w2_"):
            parameter.data.zero_()
    assert not block(*arguments).any()


@pytest.mark.parametrize("group", [128, H])
def test_int4_in_larger_groups(group):
    """A group as wide as a matrix is a scale for each row."""
    _, fine = make("int4")
    tensors, stacks = dict(fine.tensors), []
    for projection, values in zip(PROJECTIONS, (fine.gate, fine.up, fine.down), strict=True):
        names = [f"{expert}.{projection}.weight_scale" for expert in range(E)]
        old = torch.stack([tensors[name] for name in names])
        new = old[..., :: group // 32]
        tensors |= dict(zip(names, new, strict=True))
        codes = values / old.repeat_interleave(32, -1)
        stacks.append(codes * new.repeat_interleave(group, -1))
    coarse, arguments = checkpoints.Checkpoint(tensors, *stacks), call()
    grouping = {"group_size": group} if group < H else {"strategy": "channel", "group_size": None}
    block = running(varied("int4", **grouping), coarse)
    assert worst_error(block(*arguments), coarse.expected(*arguments)) < BOUND


def test_says_that_it_leaves_out_static_input_scales():
    description = running(*make("modelopt")).experts.moefuse.description()
    assert description == "fp8 without its static input scales, experts alone"


def test_the_variable_gives_mxfp4_fp8_activations_on_hopper(monkeypatch):
    monkeypatch.setenv("MOEFUSE_ACTIVATIONS", "fp8")
    (config, checkpoint), arguments = make("mxfp4"), call()
    block = running(config, checkpoint)
    description = block.experts.moefuse.description()
    error = worst_error(block(*arguments), checkpoint.expected(*arguments))
    if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9:
        assert description == "mxfp4 with FP8 activations, experts alone"
        assert BOUND < error < FP8_BOUND
    else:
        assert description == "mxfp4 (MOEFUSE_ACTIVATIONS is for mxfp4 on Hopper), experts alone"
        assert error < BOUND


def summed_over_ranks(kind, size, config, checkpoint, arguments, **options):
    total = 0
    for rank in range(size):
        with as_rank(kind, rank, size):
            total += running(config, checkpoint, **options)(*arguments).double()
    return total


@pytest.mark.parametrize("kind", ["tp", "ep"])
@pytest.mark.parametrize(
    "name",
    [
        "bf16",
        "fp8",
        "fp8_tensor",
        "fp8_channel",
        "mxfp4",
        "int4",
        "zero_points",
        "awq",
        "gptq",
        "gptq_zero_points",
        "w8a16",
        "w8a8",
        "modelopt_nvfp4",
    ],
)
def test_ranks_add_up_to_the_layer(name, kind):
    (config, checkpoint), arguments = make(name), call()
    total = summed_over_ranks(kind, 2, config, checkpoint, arguments)
    assert worst_error(total, checkpoint.expected(*arguments)) < bound(name)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("bf16", 96),
        ("bf16", 80),
        ("fp8_channel", 80),
        # SGLang rounds each rank's 96 up to 128, which parts the gate's rows from up's.
        ("mxfp4", 192),
        ("modelopt_nvfp4", 160),
        # These cut a group.
        ("awq", 192),
        ("gptq_zero_points", 192),
        pytest.param("fp8", 128, marks=pytest.mark.skipif(IS_OLD, reason="0.5.17 cuts no block")),
    ],
)
def test_narrow_shards(name, width):
    (config, checkpoint), arguments = make(name, width), call()
    total = summed_over_ranks("tp", 2, config, checkpoint, arguments, width=width)
    assert worst_error(total, checkpoint.expected(*arguments)) < bound(name)


@pytest.mark.parametrize("backend", ["auto", "marlin"])
def test_deepseek_fp4_experts_get_the_routed_scale_once(backend):
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.layers.quantization.mxfp4_flashinfer_trtllm_moe import (
        maybe_fuse_routed_scale_and_shared_add,
    )

    checkpoint, arguments = renamed(checkpoints.make("mxfp4", E, H, 96), as_deepseek_fp4), call()
    config = Fp8Config(True, weight_block_size=[32, 32], is_fp4_experts=True)
    with settings(moe_runner_backend=backend):
        block = running(None, checkpoint, width=96, quant_config=config, routed_scaling_factor=2.5)
        # The model applies it in its top-k or after the layer, where the layer does not.
        x, ids, weights = arguments
        in_top_k = 2.5 if block.experts.should_fuse_routed_scaling_factor_in_topk else 1
        routed = block(x, ids, in_top_k * weights)
        result = maybe_fuse_routed_scale_and_shared_add(block.experts, routed, None, 2.5)
    assert worst_error(result, 2.5 * checkpoint.expected(*arguments)) < BOUND


@pytest.mark.skipif(DEVICE.type != "cuda", reason="SGLang quantises on a GPU")
def test_fp8_that_sglang_makes_from_bf16():
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    (_, checkpoint), arguments = make("bf16"), call()
    block = running(None, checkpoint, quant_config=Fp8Config())
    assert block.experts.w13_weight.dtype == torch.float8_e4m3fn
    # Weights and activations each lose up to 6% a token.
    assert worst_error(block(*arguments), checkpoint.expected(*arguments)) < 0.12
