"""Compares a module with its replacement. Each check raises ValueError to say how they differ."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch

from moefuse._binding import Bound
from moefuse._layer import Layer, route
from moefuse._plans import BlockPlan, ExpertsPlan
from moefuse._weights import Bank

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


def probe_block(block: Any, plan: BlockPlan, dtype: torch.dtype) -> tuple[bool, bool]:
    """Returns whether the block gives rows whatever its input's shape, and whether in a pair."""
    bound = Bound.of(plan, block)
    token_ids = None
    if plan.table:
        table = block.get_buffer(plan.table)
        token_ids = (torch.arange(_TOKENS) * len(table) // _TOKENS).to(table.device)
    divisor = _probe_router(block, plan, bound, token_ids)

    # The original is given our choice, so that its own rounding of near-ties plays no part.
    x = _loud_input(block, plan, dtype)
    ids, weights = _route(block, plan, bound, x, token_ids)
    with _choosing(getattr(block, plan.router_module), ids, weights / divisor, plan):
        result = block(x[None].clone(), *([] if token_ids is None else [token_ids[None]]))
    expected = result[0] if isinstance(result, tuple) else result
    _compare_outputs(plan.output(block, x, token_ids, bound), expected, block)
    return expected.dim() == 2, isinstance(result, tuple)


def probe_triton_block(block: Any, plan: BlockPlan, dtype: torch.dtype) -> tuple[bool, bool]:
    """For a block that takes no choice from outside. Our experts follow the logits it returns."""
    bound = Bound.of(plan, block)
    _probe_router(block, plan, bound, None)
    x = _loud_input(block, plan, dtype)
    expected, logits = block(x[None].clone())
    ours = bound.weights.experts(plan.experts)(x, *route(logits, plan.routing))
    # It may break a tie for the last slot either way.
    last = logits.topk(plan.routing.top_k).values[:, -1:]
    is_clear = (logits >= last).sum(1, keepdim=True) == plan.routing.top_k
    _compare_outputs(ours * is_clear, expected[0] * is_clear, block)
    return False, True


def probe_experts(module: Any, plan: ExpertsPlan, dtype: torch.dtype) -> None:
    bound = Bound.of(plan, module)
    down = module.down_proj
    x = _loud_noise(module, plan.experts, down.shape[2 if plan.experts.transposed else 1], dtype)
    ids = torch.arange(2 * _TOKENS, device=x.device).view(-1, 2) % len(down)
    weights = x.new_tensor([0.75, 0.25]).repeat(_TOKENS, 1)
    _compare_outputs(bound(x, [ids, weights]), module(x.clone(), ids, weights), module)


def _probe_router(block: Any, plan: BlockPlan, bound: Bound, token_ids: Any) -> float:
    """Returns the scale that the original leaves for after its experts."""
    weight = block.get_parameter(plan.router)
    x = _noise(weight.shape[1], weight.device) * _LOGIT_DEVIATION / _row_norm(weight)
    router = getattr(block, plan.router_module)
    theirs = _route_in_float32(router, x, plan.router_arguments(block, token_ids))
    ours = _route(block, plan, bound, x, token_ids)
    return _compare_routing(_dense(*ours, plan), _dense_result(theirs, plan), plan)


def _route(block: Any, plan: BlockPlan, bound: Bound, x: Any, token_ids: Any) -> tuple[Any, Any]:
    assert isinstance(bound.operation, Layer)
    if not plan.latent:
        return bound.operation.route(x, token_ids=token_ids)
    unread = x.new_zeros(len(x), getattr(block, plan.latent.down).out_features)
    return bound.operation.route(unread, router_input=x)


def _noise(width: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(_TOKENS, width, generator=generator, dtype=torch.float32, device="cpu")
    return noise.to(device)


def _row_norm(matrix: torch.Tensor) -> float:
    """The deviation of its outputs, for inputs of deviation 1."""
    return float(matrix.float().square().sum(-1).mean().sqrt()) or 1.0


def _loud_input(block: Any, plan: BlockPlan, dtype: torch.dtype) -> torch.Tensor:
    width = block.get_parameter(plan.router).shape[1]
    x = _loud_noise(block, plan.experts, width, dtype)
    if not plan.latent:
        return x
    gain = getattr(block, plan.latent.down)(_noise(width, x.device).to(dtype)).std()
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


def _route_in_float32(router: Any, x: torch.Tensor, arguments: list[torch.Tensor]) -> Any:
    """In bfloat16, a router flips near-ties in enough tokens to hide a real difference."""

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    tensors = {name: widen(tensor) for name, tensor in router.state_dict().items()}
    return torch.func.functional_call(router, tensors, (x, *map(widen, arguments)))


def _places(result: tuple[torch.Tensor, ...]) -> tuple[int, int] | None:
    """Where a router's result has its ids, and next to them its weights. Llama-4's has no ids."""
    for index, tensor in enumerate(result):
        if not tensor.is_floating_point():
            return index, index - 1 if index else 1
    return None


def _dense(ids: torch.Tensor, weights: torch.Tensor, plan: BlockPlan) -> torch.Tensor:
    """Each token's weight for each expert."""
    zeros = weights.new_zeros(len(ids), plan.routing.num_experts)
    return zeros.scatter_add(1, ids.long(), weights)


def _dense_result(result: tuple[torch.Tensor, ...], plan: BlockPlan) -> torch.Tensor:
    places = _places(result)
    return _dense(result[places[0]], result[places[1]], plan) if places else result[0]


@contextmanager
def _choosing(router: Any, ids: Any, weights: Any, plan: BlockPlan) -> Iterator[None]:
    def replace(module: Any, arguments: Any, result: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
        places = _places(result)
        given = {places[0]: ids, places[1]: weights} if places else {0: _dense(ids, weights, plan)}
        return tuple(given.get(index, own).to(own.dtype) for index, own in enumerate(result))

    with router.register_forward_hook(replace):
        yield


def _compare_routing(ours: torch.Tensor, theirs: torch.Tensor, plan: BlockPlan) -> float:
    """Returns the scale that the original leaves for after its experts, which is 1 in most."""

    def differing(divisor: float) -> int:
        errors = (ours / divisor - theirs).norm(dim=1) / theirs.norm(dim=1)
        return int((~(errors <= _ROUTING_TOLERANCE)).sum())

    divisor = min((1.0, plan.routing.scale), key=differing)
    if differing(divisor) > _MOST_FLIPS:
        raise ValueError(
            f"its router gives other experts or weights for {differing(divisor)} of {_TOKENS}"
            " probe tokens"
        )
    return divisor


def _compare_outputs(ours: torch.Tensor, theirs: torch.Tensor, module: Any) -> None:
    is_quantised = any(tensor.element_size() == 1 for tensor in module.parameters())
    tolerance = _TOLERANCES[1 if is_quantised else ours.element_size()]
    bands = (tensor.double().reshape(len(_DEVIATIONS), -1) for tensor in (ours, theirs))
    for deviation, actual, expected in zip(_DEVIATIONS, *bands, strict=True):
        error, size = (actual - expected).norm(), expected.norm()
        if not error <= tolerance * size:
            raise ValueError(
                f"its experts' output differs by {error / size:.1%}, where {tolerance:.1%} is"
                f" allowed, for probe inputs that give gate and up a deviation of {deviation:g}"
            )
