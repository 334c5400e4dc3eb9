"""SGLang's own layers, models and loader in this process, with no scheduler around them."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers import rotary_embedding
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import (
    QUANTIZATION_METHODS,
    get_quantization_config,
    marlin_utils,
    modelopt_quant,
    moe_wna16,
)
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_context, get_parallel

from checkpoints import BOUND, CONFIGS
from moefuse._engines.sglang import hooks
from sglang import __version__

IS_OLD = __version__ == "0.5.17"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# On a GPU, FP8 weights meet FP8 activations, whose rounding the reference leaves out.
FP8_BOUND = 8e-2 if DEVICE.type == "cuda" else BOUND
E, K, H, WIDTH, T = 4, 2, 256, 256, 7


def do_without_a_gpu():
    """The three places where building and loading a model insists on an accelerator."""
    standard.get_device = lambda: "cpu"
    QUANTIZATION_METHODS["mxfp4"] = Mxfp4Config
    rotary_embedding.base._is_cpu = True


@contextmanager
def on_hopper():
    """AWQ and NVFP4 choose their methods by the GPU."""
    capability = mock.Mock(return_value=(9, 0))
    asked = dict.fromkeys(("get_device_capability", "_worker_device_capability"), capability)
    with (
        mock.patch.object(torch.cuda, "get_device_capability", capability),
        mock.patch.multiple(marlin_utils, create=True, _is_cuda=True, **asked),
        mock.patch.multiple(moe_wna16, create=True, **asked),
        mock.patch.multiple(modelopt_quant, create=True, is_cuda=lambda: True, **asked),
        # In 0.5.17 it moves a copy of the scales, which moefuse drops, to the GPU.
        mock.patch.object(modelopt_quant, "swizzle_blockscale", torch.empty_like),
    ):
        yield


@contextmanager
def settings(**flags):
    """As if the server had been started with these flags."""
    with get_context().override_server_args(device=DEVICE.type, **flags) as arguments:
        initialize_moe_config(*([arguments] if IS_OLD else []))
        yield arguments


def as_rank(kind, rank, size):
    """Layers made inside are this rank's, for a `kind` of "tp" or "ep"."""
    place = {f"moe_{kind}_rank": rank, f"moe_{kind}_size": size}
    return mock.patch.dict(get_parallel()._overrides, place)


def varied(kind, activations=None, **weights):
    """A compressed-tensors `quantization_config` with some of its settings changed."""
    config = copy.deepcopy(CONFIGS[kind])
    (group,) = config["config_groups"].values()
    group["weights"] |= weights
    if activations:
        group["input_activations"] |= activations
    return config


def method_of(quantisation):
    """The server's `--quantization`. Of those for GPTQ, only `moe_wna16` takes zero points."""
    if quantisation.get("sym") is False:
        return "moe_wna16"
    return {"awq": "awq_marlin"}.get(name := quantisation["quant_method"], name)


class Block(torch.nn.Module):
    """The least model around a layer. It loads by the same mapping as SGLang's models."""

    @on_hopper()
    def __init__(self, quantisation, width=WIDTH, hidden=H, kind=FusedMoE, **options):
        super().__init__()
        if quantisation is not None:
            config_class = get_quantization_config(method_of(quantisation))
            options["quant_config"] = config_class.from_config(copy.deepcopy(quantisation))
        options = {"num_experts": E, "top_k": K, "prefix": "model.layers.0.mlp.experts", **options}
        with set_default_torch_dtype(torch.bfloat16), DEVICE:
            self.experts = kind(hidden_size=hidden, intermediate_size=width, layer_id=0, **options)

    def load_weights(self, weights):
        names = "gate_proj", "down_proj", "up_proj"
        mapping = FusedMoE.make_expert_params_mapping(*names, self.experts.num_experts)
        parameters = dict(self.named_parameters())
        for name, tensor in weights:
            name = f"experts.{name}"
            ours, theirs, expert, shard = next(row for row in mapping if row[1] in name)
            name = name.replace(theirs, ours)
            # As Kimi-K3 does for the method that calls its packed weights `weight`.
            name = name if name in parameters else name.removesuffix("_packed")
            parameter = parameters[name]
            parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)

    def forward(self, x, ids, weights):
        logits = x.new_zeros(len(x), self.experts.num_experts)
        return self.experts(x, StandardTopKOutput(weights, ids, logits))


def offered(model, load_format="auto"):
    """What the plug-in does when SGLang has built a model."""
    hooks._after_build(model, None, LoadConfig(load_format=load_format))
    return model


def loaded(model, tensors):
    DefaultModelLoader.load_weights_and_postprocess(model, tensors.items(), DEVICE)
    return model


def running(quantisation, checkpoint, **options):
    block = offered(Block(quantisation, **options))
    assert not isinstance(block.experts.moefuse, str), block.experts.moefuse
    return loaded(block, checkpoint.tensors)


def call(tokens=T, hidden=H, size=1.0):
    """Hidden states, ids and weights."""
    generator = torch.Generator().manual_seed(1)
    x = (size * torch.randn(tokens, hidden, generator=generator)).bfloat16()
    weights, ids = torch.rand(tokens, E, generator=generator).topk(K)
    return x.to(DEVICE), ids.int().to(DEVICE), weights.to(DEVICE)
