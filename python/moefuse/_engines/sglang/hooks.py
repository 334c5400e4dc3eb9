"""Where moefuse enters SGLang: once a model is built, and once its weights are loaded.

Layers are chosen from the whole model, since some models adjust a layer after making it.
"""

import logging
import pkgutil
from inspect import signature
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from moefuse._engines import Declined
from moefuse._engines.report import summary
from sglang import __version__

logger = logging.getLogger("moefuse")

# What a layer's options and inputs mean changes from one release to the next, unannounced.
_RELEASES = ("0.5.17", "1.0.1")
_BUILD = "sglang.srt.model_loader.loader._initialize_model"
_LOAD = "sglang.srt.model_executor.model_runner.ModelRunner.load_model"
_LAYER = "sglang.srt.layers.moe.fused_moe_triton.FusedMoE"
_FIRST_PARAMETERS = {
    _BUILD: ["model_config", "load_config"],
    _LOAD: ["self"],
    f"{_LAYER}.run_moe_core": ["self", "dispatch_output"],
}


def install() -> None:
    if difference := _difference():
        logger.warning("moefuse runs nothing: SGLang %s %s.", __version__, difference)
        return
    HookRegistry.register(_BUILD, _after_build, HookType.AFTER)
    HookRegistry.register(_LOAD, _after_load, HookType.AFTER)


def _difference() -> str | None:
    if __version__.partition("+")[0].partition(".post")[0] not in _RELEASES:
        return f"is not {' or '.join(_RELEASES)}"
    for target, parameters in _FIRST_PARAMETERS.items():
        if _parameters(target)[: len(parameters)] != parameters:
            return f"has another {target}"
    return None


def _parameters(target: str) -> list[str]:
    try:
        return list(signature(pkgutil.resolve_name(target)).parameters)
    except (AttributeError, ImportError):
        return []


def _after_build(
    model: torch.nn.Module, model_config: Any, load_config: Any, *_: Any, **__: Any
) -> None:
    from moefuse._engines.sglang.experts import take_over
    from moefuse._engines.sglang.rules import require_plain_call, require_plain_engine

    for block, layer in _layers(model):
        try:
            require_plain_engine(load_config)
            require_plain_call(block, layer)
            layer.moefuse = take_over(block, layer)
        except Declined as reason:
            layer.moefuse = str(reason)


def _after_load(result: None, runner: Any, *_: Any, **__: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    taken, declined = [], []
    for _block, layer in _layers(runner.model):
        outcome = getattr(layer, "moefuse", "a loader that builds the model itself")
        if isinstance(outcome, str):
            declined.append(outcome)
        else:
            outcome.warm()
            taken.append(outcome.description())

    if get_parallel().tp_rank == 0:
        level = logging.INFO if taken and not declined else logging.WARNING
        logger.log(level, summary("SGLang", taken, declined))


def _layers(model: torch.nn.Module) -> list[tuple[Any, Any]]:
    """Each MoE layer once, after the module that holds it."""
    kind = pkgutil.resolve_name(_LAYER)
    blocks = {
        layer: block
        for block in model.modules()
        for layer in block.children()
        if isinstance(layer, kind)
    }
    return [(block, layer) for layer, block in blocks.items()]
