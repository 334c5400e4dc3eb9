"""vLLM's quantisation methods whose parameters the library reads as they are loaded."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from moefuse._engines import Declined, integers
from moefuse._engines.vllm.features import activation_of
from moefuse._engines.weights import UNQUANTISED, Recipe, compressed_nvfp4, modelopt_nvfp4

GPT_OSS = "GptOssMxfp4MoEMethod"
# These quantise a 16-bit checkpoint as it loads.
ONLINE = ("Fp8PerTensorOnlineMoEMethod", "Fp8PerBlockOnlineMoEMethod", "Fp8PtpcOnlineMoEMethod")

# Only gpt-oss's own method is known to load these with gate and up rows in turn.
_NEVER_INTERLEAVED = ("fp8", "mxfp4", "nvfp4", "int8")
_LAYERS = "vllm.model_executor.layers"
_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
# The modules of those methods, and the function with which each picks its back end.
_SELECTORS = (
    ("fused_moe.unquantized_fused_moe_method", "select_unquantized_moe_backend"),
    ("quantization.fp8", "select_fp8_moe_backend"),
    ("quantization.online.fp8", "select_fp8_moe_backend"),
    ("quantization.auto_awq", "select_wna16_moe_backend"),
    ("quantization.moe_wna16", "select_wna16_moe_backend"),
    ("quantization.auto_gptq", "select_wna16_moe_backend"),
    ("quantization.modelopt", "select_fp8_moe_backend"),
    ("quantization.modelopt", "select_mxfp8_moe_backend"),
    ("quantization.modelopt", "select_nvfp4_moe_backend"),
    ("quantization.mxfp4", "select_mxfp4_moe_backend"),
    ("quantization.mxfp4", "select_deepseek_v4_mxfp4_moe_backend"),
    (f"{_COMPRESSED}_w8a8_fp8", "select_fp8_moe_backend"),
    (f"{_COMPRESSED}_w8a8_mxfp8", "select_mxfp8_moe_backend"),
    (f"{_COMPRESSED}_w8a8_int8", "select_int8_moe_backend"),
    (f"{_COMPRESSED}_w4a4_nvfp4", "select_nvfp4_moe_backend"),
    (f"{_COMPRESSED}_wna16", "select_wna16_moe_backend"),
    (f"{_COMPRESSED}_wna16_marlin", "select_wna16_moe_backend"),
)


def method_without_back_end(make: Callable[[], Any]) -> Any:
    """The method that vLLM picks for a checkpoint. Its constructor would also pick a back end, log
    it as the one in use, and fail where none of them can run the layer."""
    with ExitStack() as stack:
        for module, selector in _SELECTORS:
            if find_spec(f"{_LAYERS}.{module}"):
                target = f"{_LAYERS}.{module}.{selector}"
                stack.enter_context(patch(target, _no_back_end, create=True))
        try:
            return make()
        except AssertionError as error:
            raise Declined("a format that vLLM ties to one of its back ends") from error


def _no_back_end(*arguments: Any, **keywords: Any) -> tuple[None, None]:
    return None, None


def recipe_of(layer: Any, method: Any) -> Recipe:
    moe, name = layer.moe_config, type(method).__name__
    recipe = replace(
        _storage(name, method, layer),
        activation=activation_of(moe),
        # That activation reads its input as pairs, however the weights were loaded.
        interleaved=moe.activation.value == "swigluoai",
        weight_on_input=layer.apply_router_weight_on_input,
    )
    if (name == GPT_OSS) != recipe.interleaved and recipe.format in _NEVER_INTERLEAVED:
        raise Declined(f"the activation {moe.activation.value} with {name}")
    if name != GPT_OSS:
        recipe.require_whole_groups(moe.intermediate_size_per_partition)
    return recipe


def _storage(name: str, method: Any, layer: Any) -> Recipe:
    if getattr(method, "requantization_source", None) is not None:
        raise Declined("weights that are quantised a second time")
    if name == "Fp8MoEMethod" or name in ONLINE:
        # Where a shard cuts a block, vLLM 0.36 loads smaller ones.
        block = getattr(method, "moe_block_shape", method.weight_block_size)
        return Recipe("fp8", scale=method.weight_scale_name, block=block and tuple(block))
    moe = layer.moe_config
    match name:
        case "UnquantizedFusedMoEMethod" if layer.params_dtype in UNQUANTISED:
            return Recipe(UNQUANTISED[layer.params_dtype])
        case "CompressedTensorsW8A8Fp8MoEMethod":
            block = method.weight_block_size
            return Recipe("fp8", scale="weight_scale", block=block and tuple(block))
        case "ModelOptFp8MoEMethod":
            return Recipe("fp8", scale="weight_scale")
        case "GptOssMxfp4MoEMethod" | "Mxfp4MoEMethod":
            return Recipe("mxfp4", scale="weight_scale", block=(1, 32))
        case (
            "PackedMxfp4MoEMethod"
            | "CompressedTensorsW4A4Mxfp4MoEMethod"
            | "CompressedTensorsW4A8Mxfp4MoEMethod"
        ):
            return Recipe("mxfp4", "weight_packed", "weight_scale", block=(1, 32))
        case "ModelOptMxFp8FusedMoE" | "CompressedTensorsW8A8Mxfp8MoEMethod":
            return Recipe("fp8", scale="weight_scale", block=(1, 32))
        case "ModelOptNvFp4FusedMoE":
            if encoding := getattr(method.quant_config, "weight_scale_encoding", None):
                raise Declined(f"NVFP4 scales in the encoding {encoding}")
            return modelopt_nvfp4(method.quant_config.group_size)
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return compressed_nvfp4()
        case "CompressedTensorsW8A8Int8MoEMethod":
            return Recipe("int8", scale="weight_scale")
        case "CompressedTensorsWNA16MoEMethod" | "CompressedTensorsWNA16MarlinMoEMethod":
            scheme = method.weight_quant
            if scheme.type != "int":
                raise Declined(f"{scheme.type}{scheme.num_bits} weights")
            group = scheme.group_size if scheme.strategy == "group" else None
            return integers.compressed(scheme.num_bits, group, scheme.symmetric, scheme.actorder)
        case "AutoGPTQMoEMethod" if not moe.has_bias:
            return integers.gptq(method.quant_config)
        case "AutoAWQMoEMethod" if not moe.has_bias:
            return integers.awq(method.quant_config)
        case "MoeWNA16Method" if not moe.has_bias:
            sizes = moe.hidden_dim, moe.intermediate_size_per_partition
            return integers.fallback(method.quant_config, *sizes)
    raise Declined(f"the format of {name}")
