"""vLLM 0.36's Marlin products, with its sort, activation and sum, in vLLM's order."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types
from vllm.utils.math_utils import round_up

from weights import Projection
from workload import Workload

GROUP = 32
HEIGHTS = (8, 16, 32, 48, 64)


def padded(tensor: Tensor, parts: int, rows: int, width: int) -> Tensor:
    """Gate and up are padded apart."""
    split = tensor.unflatten(1, (parts, -1))
    return pad(split, (0, width - split.shape[3], 0, rows - split.shape[2])).flatten(1, 2)


class Product:
    """MXFP4 if the scales are bytes, and otherwise INT4 whose code 8 is zero."""

    def __init__(self, projection: Projection, parts: int, rows: int, depth: int) -> None:
        codes, scales = projection[:2]
        assert scales is not None
        self._columns, self._depth = parts * rows, depth
        is_mxfp4 = scales.dtype == torch.uint8
        self._type = scalar_types.float4_e2m1f if is_mxfp4 else scalar_types.uint4b8
        codes = padded(codes, parts, rows, depth // 2)
        self._codes = marlin_utils_fp4._repack_marlin_experts(codes, self._columns, depth)

        def permuted(expert: Tensor) -> Tensor:
            if is_mxfp4:
                expert = expert.view(torch.float8_e8m0fnu)
            result: Tensor = marlin_utils.marlin_permute_scales(
                expert.bfloat16().T, depth, self._columns, GROUP
            )
            return marlin_utils_fp4.mxfp4_marlin_process_scales(result) if is_mxfp4 else result

        scales = padded(scales, parts, rows, depth // GROUP)
        self._scales = torch.cat([permuted(expert)[None] for expert in scales])
        multiprocessors = torch.cuda.get_device_properties(codes.device).multi_processor_count
        blocks = multiprocessors * marlin_utils.MARLIN_MAX_BLOCKS_PER_SM
        self._locks = codes.new_zeros(blocks, dtype=torch.int32)

    def __call__(
        self, rows: Tensor, order: tuple[Tensor, ...], height: int, weights: Tensor, weighs: bool
    ) -> Tensor:
        slots = weights.numel()
        result: Tensor = ops.moe_wna16_marlin_gemm(
            rows,
            rows.new_empty(slots, self._columns),
            self._codes,
            None,
            self._scales,
            None,
            None,
            self._locks,
            *order,
            weights,
            moe_block_size=height,
            top_k=slots // len(rows),
            mul_topk_weights=weighs,
            b_q_type=self._type,
            size_m=len(rows),
            size_n=self._columns,
            size_k=self._depth,
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
        )
        return result


class Chain:
    def __init__(self, work: Workload) -> None:
        hidden, inner, self._experts, _ = work.shape
        # vLLM's sizes for MXFP4: gpt-oss's 2880 become 3072 and 2944.
        self._hidden, self._inner = round_up(hidden, 256), round_up(inner, 128)
        self._gate_up = Product(work.gate_up, 2, self._inner, self._hidden)
        self._down = Product(work.down, 1, self._hidden, self._inner)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        hidden = x.shape[1]
        if hidden != self._hidden:
            x = pad(x, (0, self._hidden - hidden))
        share = ids.numel() / self._experts
        height = next((height for height in HEIGHTS if share / height < 0.9), HEIGHTS[-1])
        order = moe_align_block_size(ids, height, self._experts, ignore_invalid_experts=True)
        gate_up = self._gate_up(x, order, height, weights, weighs=False)
        activated = x.new_empty(len(gate_up), self._inner)
        torch.ops._C.silu_and_mul(activated, gate_up)
        outputs = self._down(activated, order, height, weights, weighs=True)
        y = torch.empty_like(x)
        ops.moe_sum(outputs.view(*ids.shape, -1), y)
        return y[:, :hidden]
