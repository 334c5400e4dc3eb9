"""vLLM's routers and gates in the library's terms. `Declined` leaves only that part to vLLM."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from moefuse._engines import Declined
from moefuse._engines.weights import UNQUANTISED
from moefuse._spec import Routing

_SCORES: dict[str, Any] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "sqrtsoftplus": "sqrt_softplus",
}


def routing_of(runner: Any) -> Routing:
    router = runner.router
    if type(runner) is not MoERunner:
        raise Declined(f"the model's own {type(runner).__name__}")
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        raise Declined(f"routing by {type(router).__name__}")
    if router.eplb_state is not None:
        raise Declined("load balancing")
    tables = (getattr(router, name, None) for name in ("_hash_indices_table", "bias_vl"))
    if any(table is not None for table in tables):
        raise Declined("routing by token id")
    if runner.shared_expert_gate is not None:
        raise Declined("a gate for shared experts among the logits")

    experts, bias = router.global_num_experts, selection_bias(router)
    if bias is not None and (bias.dtype != torch.float32 or bias.shape != (experts,)):
        raise Declined("a selection bias that is not one float32 for each expert")
    groups = _groups(router, bias is not None) if type(router) is GroupedTopKRouter else {}
    try:
        return Routing(
            experts,
            router.top_k,
            _SCORES.get(router.scoring_func, router.scoring_func),
            normalize=bool(router.renormalize),
            scale=getattr(router, "routed_scaling_factor", 1.0),
            **groups,
        )
    except ValueError as error:
        raise Declined(f"routing with {error}") from error


def _groups(router: Any, has_bias: bool) -> dict[str, Any]:
    groups = router.num_expert_group
    if router.global_num_experts <= groups:
        # vLLM then ignores the groups, and with no bias also the score and the scale.
        raise Declined("groups of one expert")
    return {"num_groups": groups, "top_groups": router.topk_group, "group_top": 1 + has_bias}


def selection_bias(router: Any) -> torch.Tensor | None:
    return getattr(router, "e_score_correction_bias", None)


def is_plain(gate: Any, shape: tuple[int, int]) -> bool:
    """Whether the gate is no more than `x @ weight.T + bias`, which a LoRA or quantised one is."""
    return (
        type(gate) in (ReplicatedLinear, GateLinear)
        and type(gate.quant_method) is UnquantizedLinearMethod
        # A CPU build may have moved the weight into a kernel's handle.
        and gate.weight.shape == shape
        and gate.weight.dtype in UNQUANTISED
    )


def logit_bias(gate: Any) -> torch.Tensor | None:
    return None if gate.skip_bias_add else gate.bias
