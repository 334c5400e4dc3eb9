"""The operator's gradients, recomputed from its inputs and the routing that ran.

This is plain PyTorch, so a compiler can trace it and fuse its elementwise steps.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from moefuse._spec import Routing
from moefuse._torch import formulas
from moefuse._torch.experts import backward_of_experts
from moefuse._torch.forward import form_of
from moefuse._torch.registration import ROUTE
from moefuse._torch.slots import EveryToken, SlotsByExpert
from moefuse._torch.spec import SHARED, ExpertsOptions, Spec, as_stacks
from moefuse._torch.weights import compute_dtype, is_frozen

# Without these, each slot has an expert that is held here.
_MAY_SKIP_SLOTS = frozenset(("ids", "replay", "token_ids", "bias_rows", "skip", "expert_map"))


def remember_moe(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    is_recorded = inputs[4]
    remember_route(ctx, inputs, [output[2], output[1]] if is_recorded else [])


def remember_route(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, tensors, *ctx.constants = inputs[:4]
    ctx.is_recorded = bool(output)
    ctx.save_for_backward(x, *tensors, *output)
    ctx.set_materialize_grads(False)


def of_moe(ctx: Any, gradients: list[Tensor | None]) -> Any:
    dweights = gradients[2] if ctx.is_recorded else None
    return *_differentiate(ctx, gradients[0], dweights), None, None, None, None


def of_route(ctx: Any, gradients: list[Tensor | None]) -> Any:
    return *_differentiate(ctx, None, gradients[0]), None, None


def _differentiate(ctx: Any, dy: Tensor | None, dweights: Tensor | None) -> tuple[Any, list[Any]]:
    if torch.is_grad_enabled():
        raise RuntimeError("moefuse has no second derivatives, which create_graph=True asks for")
    form = form_of(*ctx.constants)
    x, *saved = ctx.saved_tensors
    tensors, record = saved[: len(form.names)], saved[len(form.names) :]
    named = {"x": x, **form.by_name(tensors)}
    needs = [ctx.needs_input_grad[0], *ctx.needs_input_grad[1]]
    wanted = {name for name, is_needed in zip(named, needs, strict=True) if is_needed}
    step = _Pass(form.spec, named, wanted)
    with torch.autocast(x.device.type, enabled=False):
        if form.has_choice:
            record = [named["weights"], named["ids"]]
        weights, ids = record or ROUTE(x, tensors, *ctx.constants)
        step.run(ids, weights, dy, dweights)
    return step.gradient("x"), [step.gradient(name) for name in form.names]


class _Pass:
    """One backward pass, which adds up the gradients of the `wanted` among `tensors`."""

    def __init__(self, spec: Spec, tensors: dict[str, Tensor], wanted: set[str]) -> None:
        self._spec = spec
        self._tensors = tensors
        self._wanted = wanted
        self._sums: dict[str, Tensor] = {}
        # A skipped row may hold NaN, which a gradient of zero would not cancel.
        for name in tensors.keys() & {"x", "router_input", "logits"}:
            tensors[name] = self._without_skipped(tensors[name])

    def gradient(self, name: str) -> Tensor | None:
        total = self._sums.get(name)
        return None if total is None else total.to(self._tensors[name].dtype)

    def run(self, ids: Tensor, weights: Tensor, dy: Tensor | None, dweights: Tensor | None) -> None:
        tensors = self._tensors
        has_choice = "ids" in tensors
        if has_choice and "skip" in tensors:
            ids = ids.masked_fill(tensors["skip"][:, None], -1)
        if dy is not None:
            dy = self._without_skipped(dy)
            if self._spec.shared is not None:
                self._through_shared(self._spec.shared, dy)
            through = self._through_routed(ids, weights, dy)
            dweights = through if dweights is None else through + dweights
        if dweights is not None and has_choice:
            self._add("weights", dweights)
        elif dweights is not None:
            self._through_router(ids, weights, dweights)

    def _through_routed(self, ids: Tensor, weights: Tensor, dy: Tensor) -> Tensor:
        """Returns the gradient of `weights`."""
        options, x = self._spec.experts, self._tensors["x"]
        held = as_stacks(self._tensors, options)["down"].shape[0]
        if options.output_scale != 1:
            dy = dy.float() * options.output_scale
        if "expert_map" in self._tensors:
            table = self._tensors["expert_map"]
            is_known = (ids >= 0) & (ids < table.shape[0])
            ids = torch.where(is_known, table[ids * is_known], -1)
        may_skip = options.identity_experts or not _MAY_SKIP_SLOTS.isdisjoint(self._tensors)
        slots = SlotsByExpert(ids, held, all_reach_one=not may_skip)
        dweights = self._through_experts("", options, slots, weights, dy)
        if not options.identity_experts:
            return dweights
        is_identity = (ids >= held) & (ids < held + options.identity_experts)
        self._add("x", dy * torch.where(is_identity, weights, 0).float().sum(1, keepdim=True))
        return torch.where(is_identity, (dy.float() * x).sum(1, keepdim=True), dweights)

    def _through_shared(self, options: ExpertsOptions, dy: Tensor) -> None:
        x = self._tensors["x"]
        if options.output_scale != 1:
            dy = dy.float() * options.output_scale
        if "shared_gate" not in self._tensors:
            self._through_experts(SHARED, options, EveryToken(), x.new_ones((x.shape[0], 1)), dy)
            return
        weights = (x.float() @ self._tensors["shared_gate"].float().T).sigmoid()
        dweights = self._through_experts(SHARED, options, EveryToken(), weights, dy)
        self._through_linear("x", "shared_gate", dweights * weights * (1 - weights))

    def _through_experts(
        self,
        prefix: str,
        options: ExpertsOptions,
        slots: SlotsByExpert | EveryToken,
        weights: Tensor,
        dy: Tensor,
    ) -> Tensor:
        stacks = as_stacks(self._tensors, options, prefix)
        wanted = {name for name in stacks if prefix + name in self._wanted}
        if frozen := {name for name in wanted if is_frozen(name, stacks)}:
            warnings.warn(
                f"moefuse gives quantised experts no gradient, but {prefix}{min(frozen)} requires "
                "one. Freeze them with requires_grad_(False)",
                stacklevel=1,
            )
        wanted = wanted - frozen | self._wanted & {"x"}
        x = self._tensors["x"]
        gradients = backward_of_experts(options, stacks, wanted, slots, x, weights, dy)
        dweights = gradients.pop("weights")
        if "x" in gradients:
            self._add("x", gradients.pop("x"))
        for name, gradient in gradients.items():
            if options.transposed and not name.endswith("_bias"):
                gradient = gradient.mT
            self._add(prefix + name, gradient.reshape(self._tensors[prefix + name].shape))
        return dweights

    def _through_router(self, ids: Tensor, weights: Tensor, dweights: Tensor) -> None:
        tensors, routing = self._tensors, self._spec.routing
        assert routing is not None
        source = next(name for name in ("logits", "router_input", "x") if name in tensors)
        if not self._wanted & {source, "router_weight", "logit_bias", "expert_scale"}:
            return
        if formulas.is_softmax_of_chosen(routing) and "expert_scale" not in tensors:
            dlogits = formulas.through_softmax(routing, ids, weights, dweights)
        else:
            dlogits = self._through_scores(routing, source, ids, dweights)
        if "logit_bias" in self._wanted:
            self._add("logit_bias", dlogits.sum(0))
        if source == "logits":
            self._add("logits", dlogits)
        else:
            self._through_linear(source, "router_weight", dlogits)

    def _through_scores(
        self, routing: Routing, source: str, ids: Tensor, dweights: Tensor
    ) -> Tensor:
        """Returns the gradient of the logits, which it computes again from `source`."""
        tensors = self._tensors
        logits = tensors[source].float()
        if source != "logits":
            logits = logits @ tensors["router_weight"].float().T
        if "logit_bias" in tensors:
            logits = logits + tensors["logit_bias"]
        with formulas.tracked(logits) as (logits,):
            unscaled = formulas.routing_weights(routing, logits, ids)
        if "expert_scale" in tensors:
            chosen = ids.clamp_min(0).long()
            if "expert_scale" in self._wanted:
                each = torch.zeros_like(logits).scatter_add(1, chosen, dweights * unscaled)
                self._add("expert_scale", each.sum(0))
            dweights = dweights * tensors["expert_scale"][chosen]
        (dlogits,) = torch.autograd.grad(unscaled, logits, dweights)
        return dlogits

    def _through_linear(self, rows: str, matrix: str, gradient: Tensor) -> None:
        """In FP32 unless both are BF16, where PyTorch's own `linear` would round as much."""
        tensors = self._tensors
        is_narrow = tensors[rows].dtype == tensors[matrix].dtype == compute_dtype(gradient)
        gradient = gradient.to(tensors[rows].dtype if is_narrow else torch.float32)
        if rows in self._wanted:
            self._add(rows, gradient @ tensors[matrix].to(gradient.dtype))
        if matrix in self._wanted:
            self._add(matrix, gradient.T @ tensors[rows].to(gradient.dtype))

    def _add(self, name: str, gradient: Tensor) -> None:
        if name in self._wanted:
            self._sums[name] = self._sums[name] + gradient if name in self._sums else gradient

    def _without_skipped(self, rows: Tensor) -> Tensor:
        skip = self._tensors.get("skip")
        return rows if skip is None else rows.masked_fill(skip[:, None], 0)
