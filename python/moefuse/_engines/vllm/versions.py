"""The plug-in replaces private methods, so it enters only a vLLM that it was written against."""

import importlib
import inspect
from functools import reduce

import vllm
from vllm.logger import init_logger

# vLLM prints only what is logged below its own name.
logger = init_logger("vllm.moefuse")

_SERIES = ("0.26", "0.36")
_MOE = "vllm.model_executor.layers.fused_moe"
# What the plug-in replaces or calls, and the parameters that it expects after `self`.
_HOOKS = {
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method": "prefix quant_config moe_config",
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.apply": (
        "layer x topk_weights topk_ids shared_experts shared_experts_input"
    ),
    f"{_MOE}.runner.moe_runner:MoERunner._forward_impl": (
        "hidden_states router_logits shared_experts_input input_ids"
    ),
    f"{_MOE}.runner.moe_runner:MoERunner._maybe_dispatch": "hidden_states router_logits",
    f"{_MOE}.runner.moe_runner:MoERunner._maybe_combine": "shared_output hidden_states",
    f"{_MOE}.runner.moe_runner:MoERunner._sequence_parallel_context": "",
    f"{_MOE}.runner.shared_experts:SharedExperts.forward": "shared_experts_input order",
}


def install_if_known() -> None:
    if difference := _difference():
        logger.warning_once("moefuse runs nothing: vLLM %s %s.", vllm.__version__, difference)
        return
    from moefuse._engines.vllm.hooks import install

    install()


def _difference() -> str | None:
    if ".".join(vllm.__version__.split(".")[:2]) not in _SERIES:
        return f"is not {' or '.join(_SERIES)}, whose hooks it knows"
    for hook, parameters in _HOOKS.items():
        module, name = hook.split(":")
        try:
            method = reduce(getattr, name.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            return f"has no {name}"
        if list(inspect.signature(method).parameters)[1:] != parameters.split():  # type: ignore[arg-type]
            return f"has another {name}"
    return None
