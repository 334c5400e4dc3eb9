"""Humming's indexed products and activation, between vLLM's sort and sum, in vLLM's order."""

from typing import Any

import torch
from humming import dtypes, ops
from humming.forward import humming_forward, may_process_input
from humming.schema import HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config
from torch import Tensor
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

from weights import INT4_GROUP, NVFP4_GROUP, Projection
from workload import Workload

# Humming compiles this without fast maths, so it names the fast functions, as vLLM's does.
SWIGLU = "__fdividef(a, 1.f + __expf(-a)) * b"
# It reads rows through a table, which is vLLM's choice without expert parallelism.
GEMM_TYPE = "indexed"


def described(projection: Projection) -> tuple[Any, dict[str, Any]]:
    """Humming's schema, and the tensors by its names."""
    tensors = {"weight": projection.codes.view(torch.int32), "weight_scale": projection.scales}
    if projection.zero_points is None:
        schema = HummingWeightSchema(
            b_dtype=dtypes.float4e2m1,
            bs_dtype=dtypes.float8e4m3,
            weight_scale_group_size=NVFP4_GROUP,
            weight_scale_2_type="tensor",
        )
        return schema, {**tensors, "weight_scale_2": projection.global_scales}
    schema = HummingWeightSchema(
        b_dtype=dtypes.uint4,
        bs_dtype=dtypes.bfloat16,
        weight_scale_group_size=INT4_GROUP,
        has_zero_point=True,
    )
    # Eight rows share a word.
    by_group = projection.zero_points.mT.contiguous()
    words = (by_group[..., 0::2] | by_group[..., 1::2] << 4).view(torch.int32)
    return schema, {**tensors, "zero_point": words.mT.contiguous()}


class Product:
    def __init__(self, projection: Projection) -> None:
        experts, self.columns, pairs = projection.codes.shape
        schema, tensors = described(projection)
        self.config, self._tensors = prepare_and_transform_humming_tensors(
            tensors,
            self.columns,
            2 * pairs,
            schema,
            num_experts=experts,
            torch_dtype=torch.bfloat16,
        )
        self._tunings = get_heuristics_config(self.config, gemm_type=GEMM_TYPE)
        self._locks = projection.codes.new_zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32)

    def tuning(self, slots: int) -> Any:
        """Given all of them, Humming would compile those of other batch sizes too."""
        return next(tuning for above, last, tuning in self._tunings if above < slots <= last)

    def __call__(self, rows: Tensor, ids: Tensor, orders: dict[int, Any]) -> Tensor:
        """`orders` has the slots sorted for each height of tile, which two products may share."""
        slots = ids.numel()
        tuning = self.tuning(slots)
        height = tuning["block_shape"][0]
        if height not in orders:
            experts = self.config.num_experts
            orders[height] = moe_align_block_size(ids, height, experts, ignore_invalid_experts=True)
        sorted_ids, expert_ids, padded = orders[height]
        result: Tensor = humming_forward(
            self.config,
            rows,
            **self._tensors,
            outputs=rows.new_empty(slots, self.columns),
            sorted_ids=sorted_ids,
            expert_ids=expert_ids,
            num_tokens_padded=padded,
            locks=self._locks,
            top_k=slots // len(rows),
            valid_shape_m=slots,
            compute_config={"gemm_type": GEMM_TYPE},
            tuning_config=tuning,
        )
        return result


class Chain:
    def __init__(self, work: Workload) -> None:
        self._gate_up, self._down = Product(work.gate_up), Product(work.down)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        orders: dict[int, Any] = {}
        gate_up = self._gate_up(x, ids, orders)
        activated, *_ = may_process_input(
            self._down.config,
            gate_up,
            outputs=x.new_empty(len(gate_up), gate_up.shape[1] // 2),
            activation_type="binary_split",
            activation_impl=SWIGLU,
        )
        outputs = self._down(activated, ids, orders)
        y: Tensor = moe_fused_mul_sum(outputs.view(*ids.shape, -1), weights, topk_ids=ids)
        return y
