"""Recipes for integer weights. SGLang's classes for them have the fields of vLLM's."""

import math
from typing import Any

from moefuse._engines import Declined
from moefuse._engines.weights import Recipe


def compressed(bits: int, group: int | None, is_symmetric: bool, order: str | None) -> Recipe:
    # These orders are undone before the checkpoint is saved.
    is_reordered = order not in (None, "weight", "static")
    return _recipe("compressed-integers", bits, group, not is_symmetric, is_reordered)


def gptq(config: Any) -> Recipe:
    """The engines' own config for it takes only symmetric weights."""
    return _recipe("gptq", config.weight_bits, config.group_size, False, config.desc_act)


def awq(config: Any) -> Recipe:
    _require_gemm_layout(config.full_config)
    return _recipe("awq", config.weight_bits, config.group_size, config.zero_point, False)


def fallback(config: Any, hidden: int, width: int) -> Recipe:
    """`MoeWNA16Method`, which takes the GPTQ and AWQ layers that Marlin cannot."""
    given, source = config.full_config, "awq"
    if config.linear_quant_method == "gptq":
        source = given.get("checkpoint_format") or given.get("format") or "gptq"
        if source not in ("gptq", "gptq_v2"):
            raise Declined(f"the GPTQ format {source}")
    else:
        _require_gemm_layout(given)
    group = math.gcd(config.group_size, hidden, width)
    return _recipe(source, config.weight_bits, group, config.has_zp, given.get("desc_act", False))


def _require_gemm_layout(given: dict[str, Any]) -> None:
    if (version := str(given.get("version") or "gemm").lower()) != "gemm":
        raise Declined(f"the AWQ layout {version}")


def _recipe(
    source: str, bits: int, group: int | None, has_zero_points: bool, is_reordered: bool
) -> Recipe:
    if bits not in (4, 8):
        raise Declined(f"int{bits} weights")
    if bits == 8 and has_zero_points:
        raise Declined("int8 weights with zero points")
    if source == "awq" and not has_zero_points:
        raise Declined("AWQ weights without zero points")
    if is_reordered:
        raise Declined(f"int{bits} weights whose groups are reordered")
    weight, scale, zero_point, bias = (
        ("weight_packed", "weight_scale", "weight_zero_point", "bias")
        if source == "compressed-integers"
        else ("qweight", "scales", "qzeros", None)
    )
    return Recipe(
        "int4" if bits == 4 else "int8",
        weight,
        scale,
        bias=bias,
        block=None if group in (None, -1) else (1, group),
        zero_point=zero_point if has_zero_points else None,
        repacked_from=source,
    )
