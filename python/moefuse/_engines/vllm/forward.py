"""A runner's forward pass with the top-k, and if it can the gate, in the experts' launch."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from moefuse._engines import Declined
from moefuse._engines.binding import Binding
from moefuse._engines.parts import in_parts
from moefuse._engines.vllm.method import FusedMethod
from moefuse._engines.vllm.routing import is_plain, logit_bias, routing_of, selection_bias
from moefuse._engines.weights import Tensors
from moefuse._layer import Layer
from moefuse._spec import Routing


def plan_of(runner: Any) -> "Plan":
    """Made after loading, and again if a model or LoRA has since put another part in place."""
    parts = runner.gate, runner.router, runner.routed_experts.quant_method
    plan: Plan | None = vars(runner).get("moefuse_plan")
    if plan is None or plan.parts != parts:
        plan = runner.moefuse_plan = Plan(runner, parts)
    return plan


class Plan:
    """How much of a layer one launch takes. With no `routing`, vLLM's forward pass calls the
    experts."""

    def __init__(self, runner: Any, parts: tuple[Any, Any, FusedMethod]) -> None:
        self.parts = parts
        self._gate, self._router, self._method = parts
        self._binding = Binding(self._warm_layer)
        self.routing: Routing | None = None
        try:
            self.routing = routing_of(runner)
        except Declined as reason:
            self.description = f"experts alone, for {reason}"
            return
        # Under data parallelism, vLLM gathers each rank's logits with its tokens.
        self._gathers = runner.do_naive_dispatch_combine
        shape = self.routing.num_experts, runner.moe_config.hidden_dim
        self._takes_gate = not self._gathers and is_plain(self._gate, shape)
        self.description = "gate, top-k and experts" if self._takes_gate else "top-k and experts"

    def forward(self, runner: Any, x: torch.Tensor, logits: Any, shared_input: Any) -> Any:
        finish_shared = _start(runner.shared_experts, shared_input)
        if self._takes_gate:
            logits = None
        elif self._gate is not None:
            logits, _ = self._gate(x)
        with runner._sequence_parallel_context():
            x, logits, *_ = runner._maybe_dispatch(x, logits)
            routed = self._launch(runner.routed_experts, x, logits)
            return runner._maybe_combine(finish_shared(), routed)

    def _launch(self, experts: Any, x: torch.Tensor, logits: Any) -> torch.Tensor:
        router = self._router
        tensors = {**self._method.tensors(experts), "selection_bias": selection_bias(router)}
        if self._takes_gate:
            tensors |= {"router_weight": self._gate.weight, "logit_bias": logit_bias(self._gate)}
        layer, limit = self._binding(tensors), self._method.longest_part
        skip = None if self._gathers else _padding_rows(len(x))
        if router.capture_fn is None and router._routing_replay_out is None:
            return in_parts(layer, limit, x, logits=logits, skip=skip)

        ids = x.new_empty((len(x), router.top_k), dtype=torch.int32)
        record = ids, torch.empty_like(ids, dtype=torch.float32)
        routed = in_parts(layer, limit, x, logits=logits, skip=skip, record=record)
        if router.capture_fn is not None:
            router.capture_fn(ids)
        if router._routing_replay_out is not None:
            router._routing_replay_out[: len(ids)].copy_(ids)
        return routed

    def _warm_layer(self, tensors: Tensors) -> Layer:
        assert self.routing is not None
        others = dict(tensors)
        weight, bias = others.pop("router_weight", None), others.pop("logit_bias", None)
        selection = others.pop("selection_bias")
        layer = Layer(weight, self.routing, self._method.recipe.experts(others), selection, bias)
        layer.warm(self._method.moe.in_dtype)
        return layer


def _padding_rows(tokens: int) -> torch.Tensor | None:
    """The rows that only fill a CUDA graph's batch, where vLLM marks them."""
    rows = get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    return rows[:tokens] if rows is not None and len(rows) >= tokens else None


def _start(shared: Any, x: torch.Tensor) -> Callable[[], Any]:
    """Returns the function that finishes the shared experts. Of the two orders that they are called
    with, they act on one: small batches run on a side stream."""
    if shared is None:
        return lambda: None
    # vLLM 0.36 starts that stream's work before the routed experts', and 0.26 after.
    starts_early = hasattr(shared, "maybe_forward_async")
    if starts_early:
        started = shared.maybe_forward_async(x)
    else:
        shared.maybe_sync_shared_experts_stream(x)
    shared(x, SharedExpertsOrder.NO_OVERLAP)

    def finish() -> Any:
        if not starts_early:
            shared(x, SharedExpertsOrder.MULTI_STREAM_OVERLAPPED)
        elif started:
            shared.wait()
        return shared.output

    return finish
