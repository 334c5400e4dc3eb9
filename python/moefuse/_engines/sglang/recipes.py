"""What a layer's parameters hold as SGLang loads them, and what the layer computes from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sglang.srt.layers.moe import get_moe_runner_backend

from moefuse._engines import Declined, integers
from moefuse._engines.weights import UNQUANTISED, Recipe, compressed_nvfp4, modelopt_nvfp4
from moefuse._spec import Activation


@dataclass(frozen=True)
class Layout:
    recipe: Recipe
    # Weights and scales are [E, columns, rows].
    is_transposed: bool = False
    # The loader transposes the checkpoint's weights and scales.
    loader_transposes: bool = False
    # The parameters may be wider than the checkpoint, in both H and I.
    is_oversized: bool = False
    # The checkpoint has 16 bits, and SGLang quantises it after loading.
    is_quantised_late: bool = False


def layout_of(layer: Any) -> Layout:
    # A subclass may hold anything, so the name must match exactly.
    method = getattr(layer, "scheme", None) or layer.quant_method
    name = type(method).__name__
    if name not in _LAYOUTS:
        raise Declined(f"the format of {name}")
    layout = _LAYOUTS[name](method, layer)

    config = layer.moe_runner_config
    if config.apply_router_weight_on_input and layer.with_bias:
        # SGLang then multiplies the gate's and up's biases by the weight too.
        raise Declined("routing weights on the input of experts with biases")
    activation = _activation(config)
    recipe = replace(
        layout.recipe,
        bias="weight_bias" if layer.with_bias else None,
        activation=activation,
        # The flag is set by default, and SGLang heeds it for this activation alone.
        interleaved=activation.name == "swigluoai" and config.gate_up_interleaved,
        weight_on_input=config.apply_router_weight_on_input,
    )
    return replace(layout, recipe=recipe)


def output_scale(layer: Any, recipe: Recipe) -> float:
    """The routed scale, unless the model applies it, as it must around Marlin's MXFP4 kernel."""
    scale: float | None = layer.moe_runner_config.routed_scaling_factor
    is_marlin_mxfp4 = recipe.format == "mxfp4" and get_moe_runner_backend().is_marlin()
    if scale is None or layer.should_fuse_routed_scaling_factor_in_topk or is_marlin_mxfp4:
        return 1.0
    return scale


def _activation(config: Any) -> Activation:
    """The meanings that SGLang's Triton back end gives these fields."""
    name = config.activation if config.is_gated else f"{config.activation} without a gate"
    alpha, limit, clamp = config.gemm1_alpha, config.gemm1_clamp_limit, config.swiglu_limit
    beta = getattr(config, "gemm1_beta", None)
    match name, alpha, beta, limit, clamp:
        case "silu", None, None, None, _:
            return Activation("swiglu", clamp=clamp)
        case "silu", None, None, _, None:
            return Activation("swiglu", clamp=limit, clamp_after=True)
        case "silu", float() | int(), None | 1, float() | int(), None:
            return Activation("swigluoai", alpha=alpha, clamp=limit)
        case "situ", _, None, _, None:
            return Activation("situ", gate_cap=4.0 if alpha is None else alpha, up_cap=limit)
        case _, None, None, None, None if name in _PLAIN_ACTIVATIONS:
            return Activation(_PLAIN_ACTIVATIONS[name])
    has_limits = (alpha, beta, limit, clamp) != (None,) * 4
    raise Declined(f"the activation {name}{' with these limits' if has_limits else ''}")


_PLAIN_ACTIVATIONS = {
    # This one differs from "silu" only in where it rounds.
    "silu_rounded": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "relu2 without a gate": "relu2",
}


def _unquantised(method: Any, layer: Any) -> Layout:
    recipe = Recipe(UNQUANTISED[layer.w13_weight.dtype])
    return Layout(recipe, is_transposed=getattr(layer, "use_triton_kernels", False))


def _fp8(method: Any, layer: Any) -> Layout:
    if method.is_fp4_expert:
        if method.dequant_fp4_to_fp8:
            raise Declined("FP4 experts that SGLang is told to convert to FP8")
        return Layout(_mxfp4_recipe(scale="weight_scale_inv"))
    is_serialised = method.quant_config.is_checkpoint_fp8_serialized
    if not method.block_quant:
        return Layout(Recipe("fp8", scale="weight_scale"), is_quantised_late=not is_serialised)
    if not is_serialised:
        raise Declined("weights that SGLang quantises in blocks as it loads")

    rows, columns = method.weight_block_size
    if layer.intermediate_size_per_partition % rows != 0:
        raise Declined("a scale block that gate and up rows share")
    recipe = Recipe("fp8", scale="weight_scale_inv", block=(rows, columns))
    # Where a shard cuts a block, SGLang refines the blocks, and down's apart. This checks those.
    if down_block := getattr(method, "w2_weight_block_size", None):
        replace(recipe, block=tuple(down_block))
    return Layout(recipe)


def _fp8_by_row_or_matrix(method: Any, layer: Any) -> Layout:
    return Layout(Recipe("fp8", scale="weight_scale"))


def _compressed_fp8(method: Any, layer: Any) -> Layout:
    block = tuple(method.weight_block_size) if method.block_quant else None
    return Layout(Recipe("fp8", scale="weight_scale", block=block))


def _mxfp4_recipe(weight: str = "weight", scale: str = "weight_scale") -> Recipe:
    return Recipe("mxfp4", weight, scale, block=(1, 32))


def _modelopt_nvfp4(method: Any, layer: Any) -> Layout:
    if method.load_up_proj_weight_first or method.enable_flashinfer_trtllm_moe:
        raise Declined("NVFP4 weights that SGLang lays out for FlashInfer")
    if not method.quant_config.is_checkpoint_nvfp4_serialized:
        raise Declined("weights that SGLang quantises to NVFP4 as it loads")
    return Layout(modelopt_nvfp4(method.quant_config.group_size))


def _compressed_integers(method: Any, layer: Any) -> Layout:
    recipe = integers.compressed(method.num_bits, method.group_size, method.sym, method.actorder)
    return Layout(recipe, loader_transposes=True)


def _integer_fallback(method: Any, layer: Any) -> Layout:
    sizes = layer.hidden_size, layer.intermediate_size_per_partition
    return Layout(integers.fallback(method.quant_config, *sizes))


# By the class of the layer's scheme, or else of its quant method.
_LAYOUTS: dict[str, Callable[[Any, Any], Layout]] = {
    "UnquantizedFusedMoEMethod": _unquantised,
    "Fp8MoEMethod": _fp8,
    "W8A8FP8MoEMethod": _fp8_by_row_or_matrix,
    "ModelOptFp8MoEMethod": _fp8_by_row_or_matrix,
    "CompressedTensorsW8A8Fp8MoE": _compressed_fp8,
    "Mxfp4MoEMethod": lambda *_: Layout(_mxfp4_recipe(), is_oversized=True),
    "Mxfp4MarlinMoEMethod": lambda *_: Layout(
        _mxfp4_recipe(scale="weight_scale_inv"), is_oversized=True
    ),
    "CompressedTensorsW4A16Mxfp4MoE": lambda *_: Layout(_mxfp4_recipe(weight="weight_packed")),
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "CompressedTensorsW4A16Nvfp4MoE": lambda *_: Layout(compressed_nvfp4()),
    "W8A8Int8MoEMethod": lambda *_: Layout(Recipe("int8", scale="weight_scale")),
    "CompressedTensorsWNA16MoE": _compressed_integers,
    "CompressedTensorsWNA16TritonMoE": _compressed_integers,
    "GPTQMarlinMoEScheme": lambda method, _: Layout(integers.gptq(method.quant_config)),
    "AWQMoEScheme": lambda method, _: Layout(integers.awq(method.quant_config)),
    "MoeWNA16Method": _integer_fallback,
}
