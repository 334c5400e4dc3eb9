"""Registers `moefuse::moe` and `moefuse::route`, and calls them with tensors by name."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from moefuse._torch import backward, forward, private
from moefuse._torch.spec import PROJECTIONS, SHARED

OLDEST_PYTORCH = "2.7"
if torch.__version__ < OLDEST_PYTORCH:
    raise ImportError(
        f"moefuse's operator needs PyTorch {OLDEST_PYTORCH} or later, got {torch.__version__}. "
        "Layer and Experts work without it"
    )

# `names` has a word for each of `tensors`, and `spec` comes from `describe`.
_ARGUMENTS = "Tensor x, Tensor[] tensors, str names, str spec"
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order
_MATRICES = {prefix + name for prefix in ("", SHARED) for name in PROJECTIONS}

# `torch.library.custom_op` would wrap each call in checks that cost as much as the launch.
_library = torch.library.Library("moefuse", "FRAGMENT")
_library.define(f"moe({_ARGUMENTS}, bool count) -> (Tensor, Tensor, Tensor, Tensor)", tags=_TAGS)
_library.define(f"route({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS)
_moe = torch.ops.moefuse.moe.default
_route = torch.ops.moefuse.route.default


class Result(NamedTuple):
    """`ids` and `weights` are [T, k]. `counts` is [E], or empty unless it was asked for."""

    y: Tensor
    ids: Tensor
    weights: Tensor
    counts: Tensor


def moe(spec: str, x: Tensor, tensors: Mapping[str, Tensor], count: bool = False) -> Result:
    """The layer's output for `x` ([T, H]), with gradients.

    `tensors` has the weights and the call's other inputs, by the names that `Experts`, `Layer` and
    their calls give them. The shared expert's start with "shared.". With "ids" and "weights" among
    them, no router runs.
    """
    _refuse_tangents(x, tensors)
    y, ids, weights, counts = _moe(x, list(tensors.values()), " ".join(tensors), spec, count)
    if "ids" in tensors:
        return Result(y, tensors["ids"], tensors["weights"], counts)
    return Result(y, ids, weights, counts)


def route(spec: str, x: Tensor, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The ids and weights that `moe` uses for the same arguments, to the bit, with gradients."""
    _refuse_tangents(x, tensors)
    choice: tuple[Tensor, Tensor] = _route(x, list(tensors.values()), " ".join(tensors), spec)
    return choice


def _refuse_tangents(x: Tensor, tensors: Mapping[str, Tensor]) -> None:
    """PyTorch takes the tangent of an operator's output to be zero, and says nothing."""
    if private.may_have_tangents() and any(
        unpack_dual(tensor).tangent is not None for tensor in (x, *tensors.values())
    ):
        raise RuntimeError("moefuse has no forward-mode derivatives")


def _fake_moe(x: Tensor, tensors: list[Tensor], names: str, spec: str, count: bool) -> Any:
    _require_one_device(x, tensors, names)
    return forward.empty_outputs(x, tensors, forward.form_of(names, spec), count)


def _fake_route(x: Tensor, tensors: list[Tensor], names: str, spec: str) -> Any:
    _require_one_device(x, tensors, names)
    forward.require_router(forward.form_of(names, spec))
    return forward.empty_choice(x, forward.form_of(names, spec))


def _require_one_device(x: Tensor, tensors: list[Tensor], names: str) -> None:
    """One offloaded weight brings a real call here, where it would get uninitialised memory."""
    for name, tensor in zip(names.split(), tensors, strict=True):
        if tensor.device != x.device:
            raise ValueError(
                f"{name}: expected a tensor on {x.device}, like x, got {tensor.device}"
            )


def _under_autocast(operator: Any, x: Tensor, tensors: list[Tensor], names: str, *rest: Any) -> Any:
    """The GPU's experts multiply in BF16, and refuse FP32 weights. Nothing else needs a cast."""
    tensors = [
        tensor.bfloat16() if name in _MATRICES and tensor.dtype == torch.float32 else tensor
        for name, tensor in zip(names.split(), tensors, strict=True)
    ]
    with torch.autocast("cuda", enabled=False):
        return operator(x, tensors, names, *rest)


def _register(operator: Any, run: Any, fake: Any, remember: Any, differentiate: Any) -> None:
    _library.impl(operator, run, "CompositeExplicitAutograd")
    _library.impl(operator, partial(_under_autocast, operator), "AutocastCUDA")
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, differentiate, setup_context=remember, lib=_library)


_register(_moe, forward.run_moe, _fake_moe, backward.remember_moe, backward.of_moe)
_register(_route, forward.run_route, _fake_route, backward.remember_route, backward.of_route)
