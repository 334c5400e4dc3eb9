"""The settings and layers that moefuse leaves to SGLang. Each check raises `Declined`."""

from dataclasses import fields
from typing import Any

from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.lora.utils import get_normalized_target_modules
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from sglang.srt.utils import is_cpu

from moefuse._engines import Declined

# With the others, layers get logits or global ids, or their gate and up rows change places.
_BACKENDS = ("auto", "triton", "triton_kernel", "marlin", "deep_gemm")
# The others copy in weights that some engine has already repacked, or quantise as they go.
_LOAD_FORMATS = (
    *("auto", "pt", "safetensors", "npcache", "mistral", "dummy"),
    *("fastsafetensors", "instanttensor", "runai_streamer"),
)
# The fields of MoeRunnerConfig that moefuse follows, or that do not change the result.
_KNOWN_OPTIONS = (
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "top_k", "hidden_size"),
    *("intermediate_size_per_partition", "params_dtype", "layer", "layer_id", "runner_backend"),
    *("routing_method_type", "routed_scaling_factor", "apply_router_weight_on_input", "inplace"),
    *("activation", "is_gated", "gate_up_interleaved", "silu_mul_keep_fp32"),
    *("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"),
)
# The modules of sglang.srt.models whose blocks hand their experts' weights to other kernels.
_OWN_KERNELS = {"beam", "inkling_common"}


def require_plain_engine(load_config: Any) -> None:
    exchange, backend = get_moe_a2a_backend().value, get_moe_runner_backend().value
    load_format = getattr(load_config.load_format, "value", load_config.load_format)
    offload, parallel = get_exec().offload, get_parallel()
    obstacles = {
        "SGLang's CPU engine": is_cpu(),
        "LoRA on experts": _may_adapt_experts(),
        f"--moe-a2a-backend {exchange}": exchange != "none",
        f"--moe-runner-backend {backend}": backend not in _BACKENDS,
        f"--load-format {load_format}": load_format not in _LOAD_FORMATS,
        "weights offloaded to the host": offload.cpu_offload_gb or offload.offload_group_size > 0,
        "weights fetched from other ranks (--dwdp-size)": parallel.dwdp_size > 1,
        "elastic expert parallelism": get_exec().moe.elastic_ep_backend,
        # There the experts may get FP8 rows, beside hidden states that were never written.
        "context parallelism on the tensor-parallel group": getattr(
            parallel, "enable_cp_tp_group_sharing", False
        ),
    }
    for reason, applies in obstacles.items():
        if applies:
            raise Declined(reason)


def require_plain_call(block: Any, layer: Any) -> None:
    """The layer must be asked for the weighted sum of its experts, through its quant method."""
    if type(layer) is not FusedMoE:
        raise Declined(f"the layer class {type(layer).__name__}")
    if "apply" in vars(layer.quant_method) or _OWN_KERNELS & set(type(block).__module__.split(".")):
        raise Declined("the model's own kernels")
    config = layer.moe_runner_config
    for option in fields(config):
        if option.name not in _KNOWN_OPTIONS and getattr(config, option.name) != option.default:
            raise Declined(f"the layer option {option.name}")


def require_movable(reason: str) -> None:
    """Load balancing sends whole experts between ranks, and needs them contiguous."""
    if get_exec().moe.enable_eplb:
        raise Declined(f"load balancing with {reason}")


def require_lasting_padding() -> None:
    """Released memory comes back with any content, and a reload may write only the real rows."""
    features = get_exec().features
    if features.enable_memory_saver and not features.enable_weights_cpu_backup:
        raise Declined("--enable-memory-saver with an expert width that needs padding")


def _may_adapt_experts() -> bool:
    """SGLang wraps the experts if adapters may target `down_proj`, loaded yet or not."""
    lora = get_lora()
    if not (lora.enable_lora or lora.lora_paths):
        return False
    targets = lora.lora_target_modules
    return not targets or bool({"all", "down_proj"} & get_normalized_target_modules(targets))
