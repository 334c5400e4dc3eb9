"""Compares a bare module with the operator. Each check raises ValueError to say how they differ."""

from operator import attrgetter
from typing import Any

import torch

from moefuse import _layer
from moefuse._torch import describe, moe, output, route
from moefuse._transformers.block import Manners
from moefuse._transformers.experts import drop_unread_matrices
from moefuse._transformers.layout import Bank, Layout, tensor_at
from moefuse._transformers.router import RouterResult

# The deviations of gate and up that are probed. Models clamp them at 7 to 16.
_DEVIATIONS = (0.5, 2.0, 6.0, 16.0)
_TOKENS_EACH = 16
_TOKENS = len(_DEVIATIONS) * _TOKENS_EACH
# Small enough that no sigmoid saturates, which would make ties.
_LOGIT_DEVIATION = 1.5
# In float32, near-ties flip only where the GPU multiplies in TF32.
_MOST_FLIPS = 3
_ROUTING_TOLERANCE = 5e-3
# Relative L2 error, by the bytes in an activation. Both sides round, and with FP8 both quantise.
_TOLERANCES = {4: 2e-3, 2: 3e-2, 1: 1e-1}


def probe_block(
    block: Any, layout: Layout, spec: str, dtype: torch.dtype
) -> tuple[RouterResult, Manners]:
    tensors = _tensors(block, layout.operands(block))
    if layout.table:
        table = tensors["expert_table"]
        tensors["token_ids"] = (torch.arange(_TOKENS) * len(table) // _TOKENS).to(table.device)
    form, late_scale = _probe_router(block, layout, spec, tensors)

    x = _loud_input(block, layout, dtype)
    if layout.latent:
        routed = moe(spec, layout.latent.before(block, x), tensors | {"router_input": x})
        ours = layout.latent.after(block, x, routed.y)
    else:
        routed = moe(spec, x, tensors)
        ours = routed.y

    # The original is given our choice, so that its own rounding of near-ties plays no part.
    seen: dict[str, Any] = {}

    def choose(router: Any, arguments: Any, result: Any) -> tuple[torch.Tensor, ...]:
        logits = result[form.parts.index("logits")] if "logits" in form.parts else x
        given = form.packed(logits, routed.ids.long(), routed.weights / late_scale)
        parts = [part.to(own.dtype) for part, own in zip(given, result, strict=True)]
        seen.update(zip(form.parts, parts, strict=True), input=arguments[0])
        return tuple(parts)

    getattr(block, layout.router_module).register_forward_hook(choose)
    result = block(x[None].clone(), *([tensors["token_ids"][None]] if layout.table else []))
    expected, *others = result if isinstance(result, tuple) else (result,)
    _compare_outputs(ours, expected, block)
    also = [name for name in ("weights", "logits") for other in others if other is seen.get(name)]
    if len(also) != len(others) or len(others) > 1:
        raise ValueError("it returns more than its output and its router's weights or logits")
    return form, Manners(seen["input"].dim() == 2, expected.dim() == 2, "".join(also), late_scale)


def probe_triton_block(
    block: Any, original: Any, layout: Layout, spec: str, dtype: torch.dtype
) -> tuple[RouterResult, Manners]:
    """The `original` takes no choice from outside. Our experts follow the logits it returns."""
    form, _ = _probe_router(block, layout, spec, _tensors(block, layout.operands(block)))
    x = _loud_input(block, layout, dtype)
    expected, logits = original.forward(x[None].clone())
    ids, weights = _layer.route(logits, layout.routing)
    tensors = _tensors(block, layout.experts.operands(block))
    ours = output(spec, x, tensors | {"ids": ids, "weights": weights})
    # It may break a tie for the last slot either way.
    last = logits.topk(layout.routing.top_k).values[:, -1:]
    is_clear = (logits >= last).sum(1, keepdim=True) == layout.routing.top_k
    _compare_outputs(ours * is_clear, expected[0] * is_clear, block)
    return form, Manners(True, returns_rows=False, also_returns="logits", late_scale=1.0)


def probe_experts(module: Any, bank: Bank, dtype: torch.dtype) -> None:
    tensors, options = _tensors(module, bank.operands(module)), bank.options(module)
    x = _loud_noise(module, bank, tensors["down"].shape[2 if options.transposed else 1], dtype)
    ids = torch.arange(2 * _TOKENS, device=x.device).view(-1, 2) % len(tensors["down"])
    weights = x.new_tensor([0.75, 0.25]).repeat(_TOKENS, 1)
    ours = output(describe(None, options), x, tensors | {"ids": ids, "weights": weights})
    _compare_outputs(ours, module(x.clone(), ids, weights), module)


def _tensors(module: Any, operands: dict[str, str]) -> dict[str, torch.Tensor]:
    tensors = {operand: tensor_at(module, name) for name, operand in operands.items()}
    drop_unread_matrices(tensors)
    return tensors


def _probe_router(
    block: Any, layout: Layout, spec: str, tensors: dict[str, torch.Tensor]
) -> tuple[RouterResult, float]:
    """Also returns the scale that the original leaves for after its experts."""
    weight = tensors["router_weight"]
    x = _noise(weight.shape[1], weight.device) * _LOGIT_DEVIATION / _row_norm(weight)
    router = getattr(block, layout.router_module)
    arguments = [tensors[layout.router_argument]] if layout.router_argument else []
    # In bfloat16, a router flips near-ties in enough tokens to hide a real difference.
    theirs = _route_in(torch.float32, router, x, arguments)
    parts = _parts_of(theirs, RouterResult((), True).logits(x, tensors))
    narrow = dict(zip(parts, _route_in(torch.bfloat16, router, x, arguments), strict=True))
    form = RouterResult(parts, narrow.get("logits", x).dtype == torch.float32)

    if layout.latent:
        unread = x.new_zeros(len(x), tensors["down"].shape[1])
        ours = route(spec, unread, tensors | {"router_input": x})
    else:
        ours = route(spec, x, tensors)
    choices = ours, form.choice(theirs, layout.routing.top_k)
    zeros = x.new_zeros(len(x), len(weight))
    ours_dense, theirs_dense = (zeros.scatter_add(1, ids.long(), each) for ids, each in choices)
    return form, _compare_routing(ours_dense, theirs_dense, layout)


def _route_in(dtype: torch.dtype, router: Any, x: torch.Tensor, arguments: list[Any]) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    tensors = {name: cast(tensor) for name, tensor in router.named_buffers()}
    return torch.func.functional_call(router, tensors, (cast(x), *map(cast, arguments)))


def _parts_of(result: tuple[torch.Tensor, ...], logits: torch.Tensor) -> tuple[str, ...]:
    """Families, and releases of Transformers, order a router's result differently."""
    has_ids = not all(part.is_floating_point() for part in result)

    def name_of(part: torch.Tensor) -> str:
        if not part.is_floating_point():
            return "ids"
        if part.shape == logits.shape and (part - logits).norm() <= 1e-2 * logits.norm():
            return "logits"
        return "weights" if has_ids else "scores"

    parts = tuple(map(name_of, result))
    if len(set(parts)) < len(parts):
        raise ValueError("its router gives other logits for the probe tokens")
    return parts


def _noise(width: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(_TOKENS, width, generator=generator, dtype=torch.float32, device="cpu")
    return noise.to(device)


def _row_norm(matrix: torch.Tensor) -> float:
    """The deviation of its outputs, for inputs of deviation 1."""
    return float(matrix.float().square().sum(-1).mean().sqrt()) or 1.0


def _loud_input(block: Any, layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    width = tensor_at(block, layout.router).shape[1]
    x = _loud_noise(block, layout.experts, width, dtype)
    if not layout.latent:
        return x
    gain = layout.latent.before(block, _noise(width, x.device).to(dtype)).std()
    return x / (float(gain) or 1.0)


def _loud_noise(module: Any, bank: Bank, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Rows that give gate and up each of `_DEVIATIONS`, going by the first expert."""
    matrix = attrgetter(bank.gate)(module)[0]
    if matrix.element_size() > 1:
        norm = _row_norm(matrix.T if bank.transposed else matrix)
    else:
        # MXFP4 codes have a deviation near 2.5.
        codes = (
            _row_norm(matrix) if matrix.is_floating_point() else 2.5 * (2 * matrix.shape[-1]) ** 0.5
        )
        scale = attrgetter(f"{bank.gate}_scale_inv")(module)[0]
        if scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        norm = codes * float(scale.float().mean()) or 1.0
    deviations = torch.tensor(_DEVIATIONS, device=matrix.device).repeat_interleave(_TOKENS_EACH)
    return (_noise(width, matrix.device) * deviations[:, None] / norm).to(dtype)


def _compare_routing(ours: torch.Tensor, theirs: torch.Tensor, layout: Layout) -> float:
    """Returns the scale that the original leaves for after its experts, which is 1 in most."""

    def differing(divisor: float) -> int:
        errors = (ours / divisor - theirs).norm(dim=1) / theirs.norm(dim=1)
        return int((~(errors <= _ROUTING_TOLERANCE)).sum())

    divisor = min((1.0, layout.routing.scale), key=differing)
    if differing(divisor) > _MOST_FLIPS:
        raise ValueError(
            f"its router gives other experts or weights for {differing(divisor)} of {_TOKENS}"
            " probe tokens"
        )
    return divisor


def _compare_outputs(ours: torch.Tensor, theirs: torch.Tensor, module: Any) -> None:
    is_quantised = any(tensor.element_size() == 1 for tensor in module.buffers())
    tolerance = _TOLERANCES[1 if is_quantised else ours.element_size()]
    bands = (tensor.double().reshape(len(_DEVIATIONS), -1) for tensor in (ours, theirs))
    for deviation, actual, expected in zip(_DEVIATIONS, *bands, strict=True):
        error, size = (actual - expected).norm(), expected.norm()
        if not error <= tolerance * size:
            raise ValueError(
                f"its experts' output differs by {error / size:.1%}, where {tolerance:.1%} is"
                f" allowed, for probe inputs that give gate and up a deviation of {deviation:g}"
            )
