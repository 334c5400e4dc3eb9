"""The backward pass of one set of experts.

With `h` a slot's activation and `w` its weight, the slot adds `w * (h @ down.T + down_bias)`. The
gradient of `w` is then `(dy @ down) . h + dy . down_bias`, and `dy @ down` is needed anyway. So the
down projection is never recomputed, and weights multiply rows of width I rather than H.
"""

import torch
from torch import Tensor

from moefuse._torch import formulas
from moefuse._torch.slots import EveryToken, SlotsByExpert
from moefuse._torch.spec import ExpertsOptions
from moefuse._torch.weights import compute_dtype, matrices_of

Slots = SlotsByExpert | EveryToken


def backward_of_experts(
    options: ExpertsOptions,
    stacks: dict[str, Tensor],
    wanted: set[str],
    slots: Slots,
    x: Tensor,
    weights: Tensor,
    dy: Tensor,
) -> dict[str, Tensor]:
    """The gradients of "weights", and of those among "x" and `stacks` that are `wanted`."""
    dtype = compute_dtype(x)
    gradients: dict[str, Tensor] = {}
    weight = slots.of_slots(weights).to(dtype)

    def add_matrix(name: str, doutputs: Tensor, inputs: Tensor) -> None:
        # In the weights' own layout, since autograd would otherwise copy it into that.
        is_transposed = stacks[name].stride(-1) != 1
        gradients[name] = (
            slots.outer(inputs, doutputs).mT if is_transposed else slots.outer(doutputs, inputs)
        )

    tokens = slots.of_tokens(x.to(dtype).contiguous())
    inputs = tokens * weight if options.weight_on_input else tokens
    first = {n: matrices_of(n, stacks, options, dtype) for n in ("gate_up", "up") if n in stacks}
    projected = [_project(slots, inputs, first[n], stacks.get(f"{n}_bias")) for n in first]
    with formulas.tracked(*projected) as projected:
        hidden = formulas.activate(options.activation, *_gate_and_up(projected, options))

    doutputs = slots.of_tokens(dy.to(dtype).contiguous())
    dhidden = slots.times(doutputs, matrices_of("down", stacks, options, dtype))
    if "down" in wanted:
        add_matrix("down", doutputs, hidden if options.weight_on_input else hidden * weight)
    if "down_bias" in wanted:
        share = torch.ones_like(weight) if options.weight_on_input else weight
        gradients["down_bias"] = slots.total(doutputs, share)
    if not options.weight_on_input:
        dweight = _dot(dhidden, hidden)
        if "down_bias" in stacks:
            dweight += _dot(doutputs, slots.of_experts(stacks["down_bias"].to(dtype)))
        dhidden *= weight
    dprojected = dict(zip(first, torch.autograd.grad(hidden, projected, dhidden), strict=True))
    del projected, hidden, doutputs, dhidden

    for name, gradient in dprojected.items():
        if name in wanted:
            add_matrix(name, gradient, inputs)
        if f"{name}_bias" in wanted:
            gradients[f"{name}_bias"] = slots.total(gradient, torch.ones_like(weight))
    if "x" in wanted or options.weight_on_input:
        dinputs = slots.times(dprojected["gate_up"], first["gate_up"])
        if "up" in first:
            dinputs += slots.times(dprojected["up"], first["up"])
        if options.weight_on_input:
            dweight = _dot(dinputs, tokens)
            dinputs *= weight
        del tokens, inputs, dprojected
        gradients["x"] = slots.to_tokens(dinputs)
    gradients["weights"] = slots.to_slots(dweight)
    return gradients


def _project(slots: Slots, rows: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    product = slots.times(rows, matrices.mT)
    return product if bias is None else product.add_(slots.of_experts(bias))


def _gate_and_up(projected: list[Tensor], options: ExpertsOptions) -> tuple[Tensor, ...]:
    if len(projected) == 2 or options.activation.name == "relu2":
        return tuple(projected)
    (both,) = projected
    return both.unflatten(1, (-1, 2)).unbind(2) if options.interleaved else both.chunk(2, 1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True, dtype=torch.float32)
