"""Loads a small model with vLLM's own loader, and calls its MoE block without the engine."""

import gc
import importlib
import logging
import os
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch
import vllm
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.quantization import moe_wna16
from vllm.model_executor.model_loader import get_model, reload
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

import checkpoints
from models import FAMILIES

IS_OLD = vllm.__version__.startswith("0.26")
DEVICE = torch.device(current_platform.device_type)
_FACTORY = "FusedMoE" if IS_OLD else "FusedMoEFactory"
# vLLM 0.36 makes no config for a CPU without it, though only its model runner needs it.
_CLAIM_TRITON = patch("vllm.triton_utils.HAS_TRITON", True)
_MODULES = {"qwen3": "qwen3_moe", "deepseek": "deepseek_v2"}


def module_of(family):
    return importlib.import_module(f"vllm.model_executor.models.{_MODULES.get(family, family)}")


@cache
def register_families():
    """vLLM would otherwise inspect each class in a new process."""
    for family, config in FAMILIES.items():
        (name,) = config["architectures"]
        ModelRegistry.register_model(name, getattr(module_of(family), name))


def configure(folder, **arguments):
    register_families()
    plain = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128}
    with _CLAIM_TRITON:
        return EngineArgs(str(folder), **plain, **arguments).create_engine_config()


@cache
def join_alone():
    with _CLAIM_TRITON:
        config = VllmConfig()
    with set_current_vllm_config(config):
        store = f"file://{os.path.join(tempfile.mkdtemp(), 'store')}"
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel()
    # The loader collects garbage several times, which takes seconds with all of vLLM to look at.
    gc.freeze()


@contextmanager
def as_rank(rank, ranks):
    """One process plays each rank in turn. Its all-reduce does nothing, and the test adds up."""
    with ExitStack() as stack:
        for group in (distributed.get_tp_group(), distributed.get_ep_group()):
            place = {"rank_in_group": rank, "rank": rank, "world_size": ranks}
            stack.enter_context(patch.multiple(group, **place, all_reduce=lambda tensor: tensor))
        yield


@contextmanager
def logged():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm.moefuse").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("vllm.moefuse").removeHandler(handler)


@contextmanager
def building(family, config, options):
    """`options` replace the keywords with which the model makes its MoE layer."""
    module = module_of(family)
    factory = getattr(module, _FACTORY)
    no_cpu = SimpleNamespace(is_cpu=lambda: False)
    hopper = SimpleNamespace(get_device_capability=lambda: DeviceCapability(9, 0))
    with (
        set_current_vllm_config(config),
        patch.object(module, _FACTORY, lambda **given: factory(**given | (options or {}))),
        # vLLM 0.36 would make a router that only its CPU build uses.
        patch.object(router_factory, "current_platform", no_cpu, create=True),
        # vLLM's second method for AWQ asks for a GPU.
        patch.object(moe_wna16, "current_platform", hopper),
    ):
        try:
            yield
        finally:
            # vLLM leaves the model's in place after an error.
            torch.set_default_dtype(torch.float32)


class Loaded:
    def __init__(self, family, config, options=None):
        self.config = config
        with building(family, config, options), logged() as lines:
            self.model = get_model(vllm_config=config)
        (self.line,) = lines or [None]
        layer = self.model.model.layers[0]
        self.block = layer.block_sparse_moe if family == "mixtral" else layer.mlp
        self.runner = self.block.experts

    @torch.no_grad()
    def __call__(self, x, **context):
        with set_forward_context(None, self.config, **context):
            return self.block(x.to(DEVICE)).cpu()

    @torch.no_grad()
    def reload(self, tensors):
        """As the engine's `reload_weights` does."""
        with set_current_vllm_config(self.config):
            if IS_OLD:
                reload.initialize_layerwise_reload(self.model)
                self.model.load_weights(tensors.items())
                reload.finalize_layerwise_reload(self.model, self.config.model_config)
            else:
                reload.start_reload(self.model)
                self.model.load_weights(tensors.items())
                reload.finish_reload(self.model, self.config.model_config, DEVICE)


def load(model, folder, options=None, **arguments):
    join_alone()
    return Loaded(model.family, configure(model.save(folder), **arguments), options)


def tokens(model, count=12):
    generator = torch.Generator().manual_seed(7)
    return torch.randn(count, model.hidden, generator=generator).bfloat16()


def choice(model, x, rounded=False):
    """The family's routing, in float64. Where vLLM makes the logits, they are `rounded`."""
    block = model.block()
    if rounded or model.family in ("mixtral", "gpt_oss"):
        bias = block.bias.bfloat16() if model.family == "gpt_oss" else None
        logits = torch.nn.functional.linear(x, block.gate, bias).double()
    else:
        logits = x.double() @ block.gate.double().T
    if model.family != "deepseek":
        ids = logits.argsort(dim=-1, descending=True, stable=True)[:, : model.top_k]
        return ids, logits.gather(1, ids).softmax(-1)
    keys = (logits.sigmoid() + block.bias).unflatten(1, (4, -1))
    groups = keys.topk(2).values.sum(-1)
    keys[groups < groups.topk(2).values[:, -1:]] = -torch.inf
    ids = keys.flatten(1).topk(model.top_k).indices
    scores = logits.sigmoid().gather(1, ids)
    return ids, 2.5 * scores / scores.sum(1, keepdim=True)


def expected(model, x, rounded=False, **keywords):
    block = model.block()
    if model.family == "gpt_oss":
        keywords["activation"] = checkpoints.swigluoai
    result = block.experts.expected(x, *choice(model, x, rounded), **keywords)
    if model.family == "deepseek":
        result += block.shared.expected(x, torch.zeros(len(x), 1), torch.ones(len(x), 1))
    return result
