"""Humming's indexed products and activation, between vLLM's sort and sum, in vLLM's order."""

from typing import Any

import torch
from humming import dtypes, ops
from humming.forward import humming_forward, may_process_input
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config
from torch import Tensor
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

from weights import Projection
from workload import Workload

# Humming compiles this without fast maths, so it names the fast functions, as vLLM's does.
SWIGLU = "__fdividef(a, 1.f + __expf(-a)) * b"
# It reads rows through a table, which is vLLM's choice without expert parallelism.
GEMM_TYPE = "indexed"
# As vLLM has it. Humming pads the weights itself, and takes and gives rows of the true width.
PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
FP8_BY_TOKEN = HummingInputSchema(
    a_dtype=dtypes.float8e4m3, input_scale_dtype=dtypes.float32, input_quant_mode="dynamic_token"
)


def described(projection: Projection) -> tuple[Any, dict[str, Any]]:
    """Humming's schema, and the tensors by its names."""
    tensors = {"weight": projection.codes.view(torch.int32), "weight_scale": projection.scales}
    assert projection.scales is not None
    group = 2 * projection.codes.shape[2] // projection.scales.shape[2]
    if projection.scales.dtype == torch.uint8:
        schema = HummingWeightSchema(
            b_dtype=dtypes.float4e2m1, bs_dtype=dtypes.float8e8m0, weight_scale_group_size=group
        )
        return schema, {**tensors, "weight_scale": projection.scales.view(torch.float8_e8m0fnu)}
    if projection.global_scales is not None:
        schema = HummingWeightSchema(
            b_dtype=dtypes.float4e2m1,
            bs_dtype=dtypes.float8e4m3,
            weight_scale_group_size=group,
            weight_scale_2_type="tensor",
        )
        return schema, {**tensors, "weight_scale_2": projection.global_scales}
    schema = HummingWeightSchema(
        b_dtype=dtypes.uint4,
        bs_dtype=dtypes.bfloat16,
        weight_scale_group_size=group,
        has_zero_point=projection.zero_points is not None,
    )
    if projection.zero_points is None:
        # Code 8 is zero.
        return schema, tensors
    # Eight rows share a word.
    by_group = projection.zero_points.mT.contiguous()
    words = (by_group[..., 0::2] | by_group[..., 1::2] << 4).view(torch.int32)
    return schema, {**tensors, "zero_point": words.mT.contiguous()}


class Product:
    def __init__(self, projection: Projection, fp8: bool) -> None:
        experts, self.columns, pairs = projection.codes.shape
        schema, tensors = described(projection)
        self.config, self._tensors = prepare_and_transform_humming_tensors(
            tensors,
            self.columns,
            2 * pairs,
            schema,
            input_schema=FP8_BY_TOKEN if fp8 else None,
            num_experts=experts,
            torch_dtype=torch.bfloat16,
            **PADDING,
        )
        self._tunings = get_heuristics_config(self.config, gemm_type=GEMM_TYPE)
        self._locks = projection.codes.new_zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32)

    def tuning(self, slots: int) -> Any:
        """Given all of them, Humming would compile those of other batch sizes too."""
        return next(tuning for above, last, tuning in self._tunings if above < slots <= last)

    def __call__(
        self, rows: Tensor, ids: Tensor, orders: dict[int, Any], **activation: str
    ) -> Tensor:
        """`orders` has the slots sorted for each height of tile, which two products may share."""
        slots = ids.numel()
        tuning = self.tuning(slots)
        height = tuning["block_shape"][0]
        if height not in orders:
            experts = self.config.num_experts
            orders[height] = moe_align_block_size(ids, height, experts, ignore_invalid_experts=True)
        sorted_ids, expert_ids, padded = orders[height]
        # One kernel activates and quantises. With neither to do, there is none.
        inputs, _, token_scales = may_process_input(self.config, rows, **activation)
        result: Tensor = humming_forward(
            self.config,
            inputs,
            input_scale=token_scales,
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
    def __init__(self, work: Workload, fp8: bool = False) -> None:
        self._gate_up, self._down = Product(work.gate_up, fp8), Product(work.down, fp8)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        orders: dict[int, Any] = {}
        gate_up = self._gate_up(x, ids, orders)
        outputs = self._down(
            gate_up, ids, orders, activation_type="binary_split", activation_impl=SWIGLU
        )
        y: Tensor = moe_fused_mul_sum(outputs.view(*ids.shape, -1), weights, topk_ids=ids)
        return y
