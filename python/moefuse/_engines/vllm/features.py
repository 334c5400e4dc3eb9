"""What a layer may be asked to do, apart from its format and its routing."""

from typing import Any

from vllm.config import get_current_vllm_config

from moefuse._engines import Declined
from moefuse._spec import Activation

# The subclasses here change only how weights are loaded.
_EXPERTS = ("RoutedExperts", "GptOssRoutedExperts", "DbrxExperts", "TransformersRoutedExperts")
# These hand over tensors that another process has already packed for its back end.
_PACKED_LOAD_FORMATS = ("ipc_cache", "model_share", "modelexpress")
# The others need a modular kernel, which takes tokens already sorted by expert.
_GATHERING_BACK_ENDS = ("allgather_reducescatter", "naive")


def require_features(layer: Any) -> None:
    config, moe = get_current_vllm_config(), layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    exchange = parallel.all2all_backend
    exchanges = parallel.dp_size > 1 or parallel.is_sequence_parallel or exchange == "passthrough"
    load_format = config.load_config.load_format
    obstacles = {
        f"the model's own {type(layer).__name__}": type(layer).__name__ not in _EXPERTS,
        "LoRA on experts": moe.is_lora_enabled,
        f"the all-to-all back end {exchange}": exchanges and exchange not in _GATHERING_BACK_ENDS,
        "elastic expert parallelism": config.parallel_config.enable_elastic_ep,
        "prefill context parallelism": parallel.pcp_size > 1,
        "shared experts among the routed ones": layer.expert_map_manager.num_fused_shared_experts,
        "weights offloaded to the CPU": (
            offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
        ),
        f"the load format {load_format}": load_format in _PACKED_LOAD_FORMATS,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise Declined(reason)


def activation_of(moe: Any) -> Activation:
    name, limit = moe.activation.value, moe.swiglu_limit
    try:
        activation = _activation(name, moe)
    except ValueError as error:
        raise Declined(f"the activation {name} with {error}") from error
    # vLLM's back ends disagree on a parameter that the formula lacks.
    given = limit, moe.swiglu_alpha, moe.swiglu_beta
    used = activation.clamp, activation.alpha, activation.up_bias
    if any(value not in (None, meant) for value, meant in zip(given, used, strict=True)):
        raise Declined(f"the activation {name} with (limit, alpha, beta) = {given}")
    return activation


def _activation(name: str, moe: Any) -> Activation:
    limit = moe.swiglu_limit
    match name:
        case "silu":
            return Activation(clamp=limit)
        case "swigluoai":
            return Activation("swigluoai")
        case "swigluoai_uninterleave" if limit is not None:
            alpha = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
            return Activation(alpha=alpha, up_bias=moe.swiglu_beta or 0.0, clamp=limit)
        case "swiglustep":
            return Activation(clamp=7.0 if limit is None else limit, clamp_after=True)
        case "gelu":
            return Activation("geglu")
        case "gelu_tanh":
            return Activation("geglu_tanh")
        case "relu2_no_mul":
            return Activation("relu2")
        case "situ" if moe.activation_situ_beta is not None:
            caps = moe.activation_situ_beta, moe.activation_situ_linear_beta
            return Activation("situ", gate_cap=caps[0], up_cap=caps[1])
    raise Declined(f"the activation {name}")
