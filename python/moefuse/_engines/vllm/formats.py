"""vLLM's quantisation methods whose parameters the library reads as they are loaded."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from moefuse._engines import Declined
from moefuse._engines.vllm.features import activation_of
from moefuse._engines.weights import UNQUANTISED, Recipe

GPT_OSS = "GptOssMxfp4MoEMethod"
# These quantise a 16-bit checkpoint as it loads.
ONLINE = ("Fp8PerTensorOnlineMoEMethod", "Fp8PerBlockOnlineMoEMethod", "Fp8PtpcOnlineMoEMethod")

_LAYERS = "vllm.model_executor.layers"
_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
# The modules of those methods, and the function with which each picks its back end.
_SELECTORS = (
    ("fused_moe.unquantized_fused_moe_method", "select_unquantized_moe_backend"),
    ("quantization.fp8", "select_fp8_moe_backend"),
    ("quantization.online.fp8", "select_fp8_moe_backend"),
    ("quantization.auto_gptq", "select_wna16_moe_backend"),
    ("quantization.modelopt", "select_fp8_moe_backend"),
    ("quantization.mxfp4", "select_mxfp4_moe_backend"),
    ("quantization.mxfp4", "select_deepseek_v4_mxfp4_moe_backend"),
    (f"{_COMPRESSED}_w8a8_fp8", "select_fp8_moe_backend"),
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
    if (name == GPT_OSS) != recipe.interleaved and recipe.format in ("mxfp4", "fp8"):
        raise Declined(f"the activation {moe.activation.value} with {name}")
    if recipe.is_packed and name != GPT_OSS:
        multiple = recipe.block[1] if recipe.block else 8
        if moe.intermediate_size_per_partition % multiple != 0:
            raise Declined(f"4-bit experts whose width on a rank is no multiple of {multiple}")
    return recipe


def _storage(name: str, method: Any, layer: Any) -> Recipe:
    if getattr(method, "requantization_source", None) is not None:
        raise Declined("weights that are quantised a second time")
    if name == "Fp8MoEMethod" or name in ONLINE:
        # Where a shard cuts a block, vLLM 0.36 loads smaller ones.
        block = getattr(method, "moe_block_shape", method.weight_block_size)
        return Recipe("fp8", scale=method.weight_scale_name, block=block and tuple(block))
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
        case "CompressedTensorsWNA16MoEMethod" | "CompressedTensorsWNA16MarlinMoEMethod":
            return _compressed_int4(method.weight_quant)
        case "AutoGPTQMoEMethod" if not layer.moe_config.has_bias:
            config = method.quant_config
            _require_plain_int4(f"int{config.weight_bits}", config.is_sym, config.desc_act)
            block = (1, config.group_size) if config.group_size > 0 else None
            return Recipe("int4", "qweight", "scales", bias=None, block=block)
    raise Declined(f"the format of {name}")


def _compressed_int4(scheme: Any) -> Recipe:
    is_reordered = scheme.actorder in ("group", "dynamic")
    _require_plain_int4(f"{scheme.type}{scheme.num_bits}", scheme.symmetric, is_reordered)
    block = (1, scheme.group_size) if scheme.strategy == "group" else None
    return Recipe("int4", "weight_packed", "weight_scale", block=block)


def _require_plain_int4(kind: str, is_symmetric: bool, is_reordered: bool) -> None:
    if kind != "int4":
        raise Declined(f"{kind} weights")
    if not is_symmetric:
        raise Declined("int4 weights with zero points")
    if is_reordered:
        raise Declined("int4 weights whose groups are reordered")
