"""Where moefuse enters vLLM: a layer's choice of method, its forward pass, and the model's loading.

These wrap the classes' own methods. `register_oot` goes by exact class names, so it would miss the
subclasses of models such as gpt-oss, and it admits only one plug-in.
"""

from collections.abc import Callable
from functools import cache, wraps
from importlib import metadata
from typing import Any

from vllm import envs
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER, BaseModelLoader

from moefuse._engines import ACTIVATIONS, SWITCH, Declined, activations
from moefuse._engines.report import summary
from moefuse._engines.vllm.forward import plan_of
from moefuse._engines.vllm.method import FusedMethod, fused_method
from moefuse._engines.vllm.versions import logger

Method = Callable[..., Any]


@cache
def install() -> None:
    RoutedExperts._get_quant_method = _choosing(RoutedExperts._get_quant_method)
    MoERunner._forward_impl = _forwarding(MoERunner._forward_impl)
    for loader in {BaseModelLoader, *_LOAD_FORMAT_TO_MODEL_LOADER.values()}:
        if "load_model" in vars(loader):
            loader.load_model = _reporting(loader.load_model)
    # These key the cache of compiled models, whose graphs hold the padding that a back end asks
    # for. Ray also copies them to its workers.
    version = metadata.version("moefuse")
    envs.environment_variables[SWITCH] = lambda: version
    envs.environment_variables[ACTIVATIONS] = activations


def report(model: Any) -> str:
    taken, declined = [], []
    runners = [module for module in model.modules() if isinstance(module, MoERunner)]
    for runner in runners:
        experts = runner.routed_experts
        if isinstance(experts.quant_method, FusedMethod):
            format = experts.quant_method.recipe.describe(experts)
            taken.append(f"{format}, {plan_of(runner).description}")
        else:
            own = f"the model's own {type(experts).__name__}"
            declined.append(getattr(experts, "moefuse_declined", own))
    return summary("vLLM", taken, declined)


def _choosing(stock: Method) -> Method:
    @wraps(stock)
    def get_quant_method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        try:
            return fused_method(layer, lambda: stock(layer, prefix, quant_config, moe_config))
        except Declined as reason:
            layer.moefuse_declined = str(reason)
        return stock(layer, prefix, quant_config, moe_config)

    return get_quant_method


def _forwarding(stock: Method) -> Method:
    @wraps(stock)
    def forward_impl(
        runner: Any,
        hidden_states: Any,
        router_logits: Any,
        shared_experts_input: Any,
        input_ids: Any = None,
    ) -> Any:
        if isinstance(runner.routed_experts.quant_method, FusedMethod):
            plan = plan_of(runner)
            if plan.routing is not None:
                return plan.forward(runner, hidden_states, router_logits, shared_experts_input)
        return stock(runner, hidden_states, router_logits, shared_experts_input, input_ids)

    return forward_impl


def _reporting(stock: Method) -> Method:
    @wraps(stock)
    def load_model(*arguments: Any, **keywords: Any) -> Any:
        model = stock(*arguments, **keywords)
        if get_tensor_model_parallel_rank() == 0:
            logger.info("%s", report(model))
        return model

    return load_model
