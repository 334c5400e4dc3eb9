"""moefuse and its peers, each from BF16 hidden states to BF16 hidden states.

Peers that start from routed tokens get cuBLAS's router GEMM and moefuse's top-k in front.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import moefuse
from weights import BLOCK
from workload import Workload

# Takes the hidden states, the ids and the weights.
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def routing_of(work: Workload) -> moefuse.Routing:
    return moefuse.Routing(work.shape.experts, work.shape.top_k, normalize=True)


def route(work: Workload, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return moefuse.route(work.logits(x, bias), routing_of(work))


def moefuse_experts(work: Workload) -> moefuse.Experts:
    return moefuse.Experts(
        work.gate_up.codes,
        work.down.codes,
        gate_up_scale=work.gate_up.scales,
        down_scale=work.down.scales,
        gate_up_zero_point=work.gate_up.zero_points,
        down_zero_point=work.down.zero_points,
        gate_up_global_scale=work.gate_up.global_scales,
        down_global_scale=work.down.global_scales,
        **work.format.options,
    )


def moefuse_layer(work: Workload) -> moefuse.Layer:
    return moefuse.Layer(work.router, routing_of(work), moefuse_experts(work))


def whole_layer(
    work: Workload, experts: Experts, bias: Tensor | None
) -> Callable[[Tensor], Tensor]:
    if isinstance(experts, moefuse.Experts):
        return moefuse.Layer(work.router, routing_of(work), experts, logit_bias=bias)
    return lambda x: experts(x, *route(work, x, bias))


def mega_moe(work: Workload, max_tokens: int) -> Experts:
    import deep_gemm
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group(
            "nccl",
            store=torch._C._distributed_c10d.HashStore(),
            rank=0,
            world_size=1,
            device_id=torch.device("cuda:0"),
        )
    hidden, inner, experts, top_k = work.shape
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(
        dist.group.WORLD, experts, max_tokens, top_k, hidden, inner
    )
    weights = deep_gemm.transform_weights_for_mega_moe_sm90(work.gate_up[:2], work.down[:2])

    def forward(x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        from chain import quantize

        quantize(x, buffer.x, buffer.x_sf)
        buffer.topk_idx[: len(x)] = ids
        buffer.topk_weights[: len(x)] = scores
        y = torch.empty_like(x)
        deep_gemm.fp8_mega_moe(y, *weights, buffer)
        return y

    return forward


def grouped_chain(work: Workload, _max_tokens: int) -> Experts:
    from chain import run_chain

    return partial(run_chain, work)


def humming(work: Workload, _max_tokens: int) -> Experts:
    from humming_chain import Chain

    return Chain(work, work.format.has_fp8_activations)


def marlin(work: Workload, _max_tokens: int) -> Experts:
    from marlin_chain import Chain

    return Chain(work)


def vllm_triton(work: Workload, _max_tokens: int) -> Experts:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    config = fp8_w8a8_moe_quant_config(
        work.gate_up.scales, work.down.scales, block_shape=[BLOCK, BLOCK]
    )

    def forward(x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        y: Tensor = fused_experts(
            x, work.gate_up.codes, work.down.codes, scores, ids, quant_config=config
        )
        return y

    return forward


def grouped_mm(work: Workload, _max_tokens: int) -> Experts:
    from transformers.integrations.moe import grouped_mm_experts_forward

    def swiglu(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * up

    module = torch.nn.Module()
    vars(module).update(
        gate_up_proj=work.gate_up.codes,
        down_proj=work.down.codes,
        num_experts=work.shape.experts,
        has_gate=True,
        has_bias=False,
        is_transposed=False,
        _apply_gate=swiglu,
    )

    def forward(x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        y: Tensor = grouped_mm_experts_forward(module, x, ids.long(), scores)
        return y

    return forward


CONTENDERS: dict[str, Callable[[Workload, int], Experts]] = {
    "moefuse": lambda work, _: moefuse_experts(work),
    "mega-moe": mega_moe,
    "deepgemm-chain": grouped_chain,
    "vllm-triton": vllm_triton,
    "humming": humming,
    "marlin": marlin,
    "grouped-mm": grouped_mm,
}
