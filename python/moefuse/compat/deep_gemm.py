"""The MegaMoE calls of sgl-deep-gemm on Hopper, with its arguments and its buffer's fields."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from moefuse._layer import experts_spec
from moefuse._native import native
from moefuse._ranks import TIMEOUT_SECONDS, experts_of, place_in
from moefuse._spec import Activation, by_name
from moefuse._tensors import run
from moefuse._transport import SymmetricBuffer, Transport

__all__ = [
    "fp8_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "mega_moe_pre_dispatch_sm90",
    "transform_weights_for_mega_moe_sm90",
]

_BLOCK = 128
# FP8 values, and their scales.
Weights = tuple[Tensor, Tensor]


class SymmBuffer:
    """The caller fills the first T rows of `x`, `x_sf`, `topk_idx` and `topk_weights`."""

    def __init__(
        self, group: Any, sizes: tuple[int, int, int, int, int], activation: str, timeout: float
    ) -> None:
        self.group, self.activation = group, activation
        self.num_experts, self.num_max_tokens_per_rank, self.num_topk = sizes[:3]
        self.hidden, self.intermediate_hidden = sizes[3:]
        device = torch.device("cuda", torch.cuda.current_device())
        self._place = place_in(group)
        self._operations: dict[object, Any] = {}
        l1, l2 = self._shapes(device)
        self._memory: SymmetricBuffer | None = SymmetricBuffer.fitting(
            self._shard(l1, l2, _activation(activation)),
            Transport(group, str(device), timeout),
            self.num_max_tokens_per_rank,
        )

        def rows(width: int, dtype: torch.dtype) -> Any:
            return torch.empty(self.num_max_tokens_per_rank, width, dtype=dtype, device=device)

        self.x = rows(self.hidden, torch.float8_e4m3fn)
        self.x_sf = rows(-(-self.hidden // _BLOCK), torch.float32)
        self.topk_idx = rows(self.num_topk, torch.int64).fill_(-1)
        self.topk_weights = rows(self.num_topk, torch.float32).zero_()

    def destroy(self) -> None:
        """Lets go of the memory, and of the weights that calls have borrowed."""
        self._operations.clear()
        self._memory = self.group = self.x = self.x_sf = self.topk_idx = self.topk_weights = None

    def _operation(self, l1: Weights, l2: Weights, activation: Activation) -> Any:
        if self._memory is None:
            raise ValueError("sym_buffer: expected a live buffer, got one that was destroyed")
        key = activation, *((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in (*l1, *l2))
        if key not in self._operations:
            self._operations[key] = self._memory.bind(self._shard(l1, l2, activation))
        return self._operations[key]

    def _shard(self, l1: Weights, l2: Weights, activation: Activation) -> Any:
        experts = by_name(
            experts_spec(
                activation, gate_up=l1[0], down=l2[0], gate_up_scale=l1[1], down_scale=l2[1]
            )
        )
        return native.make_expert_shard(*self._place, self.num_experts, self.num_topk, *experts)

    def _shapes(self, device: torch.device) -> list[Weights]:
        """Views that have the shapes of this rank's weights, and next to no memory."""
        own = len(experts_of(self.group, self.num_experts))

        def view(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(columns, dtype=dtype, device=device).expand(own, rows, columns)

        hidden, inner = self.hidden, self.intermediate_hidden
        return [
            (
                view(parts * rows, depth, torch.float8_e4m3fn),
                view(parts * -(-rows // _BLOCK), -(-depth // _BLOCK), torch.float32),
            )
            for parts, rows, depth in ((2, inner, hidden), (1, hidden, inner))
        ]


def get_symm_buffer_for_mega_moe(
    group: Any,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    use_fp8_dispatch: bool | None = True,
    activation: str = "swiglu",
    *,
    mma_type: str = "fp8xfp4",
    timeout: float = TIMEOUT_SECONDS,
) -> SymmBuffer:
    """Every rank of `group` calls it. `activation` is "swiglu" or "swigluoai"."""
    if use_fp8_dispatch is False or not mma_type.startswith("fp8x"):
        raise ValueError(
            f"use_fp8_dispatch, mma_type: expected FP8 tokens, got {use_fp8_dispatch}, {mma_type!r}"
        )
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    return SymmBuffer(group, sizes, activation, timeout)


def transform_weights_for_mega_moe_sm90(
    l1_weights: Weights, l2_weights: Weights
) -> tuple[Weights, Weights]:
    """The kernel reads the checkpoint's own layout, so nothing is copied."""
    return l1_weights, l2_weights


def mega_moe_pre_dispatch_sm90(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    buf_x: Tensor,
    buf_x_sf: Tensor,
    buf_topk_idx: Tensor,
    buf_topk_weights: Tensor,
    num_tokens: int,
    group_size: int = 128,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Quantises the first `num_tokens` rows of `x` into the buffer, with their ids and weights."""
    if group_size != _BLOCK:
        raise ValueError(f"group_size: expected {_BLOCK}, got {group_size}")
    most = min(len(x), len(buf_x))
    if not 0 <= num_tokens <= most:
        raise ValueError(
            f"num_tokens: expected 0 to {most}, which x and the buffer hold, got {num_tokens}"
        )
    rows = slice(num_tokens)
    run(native.quantize_rows, x=x[rows], buf_x=buf_x[rows], buf_x_sf=buf_x_sf[rows])
    buf_topk_idx[rows] = topk_idx[rows]
    torch.mul(topk_weights[rows].float(), routed_scaling_factor, out=buf_topk_weights[rows])


def fp8_mega_moe(
    y: Tensor,
    l1_weights: Weights,
    l2_weights: Weights,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    recipe: tuple[int, int, int] = (128, 128, 128),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
    *,
    activation_alpha: float | None = None,
    activation_up_bias: float | None = None,
) -> None:
    """Writes `y` ([T, H]) from the buffer's first T rows. `fast_math` changes nothing.

    Left out, the clamp, alpha and up bias are those of the activation's name.
    """
    if tuple(recipe) != (_BLOCK,) * 3:
        raise ValueError(f"recipe: expected (128, 128, 128), got {recipe}")
    if sym_buffer.activation not in (activation, "swiglu"):
        raise ValueError(
            f"activation: expected the buffer's {sym_buffer.activation!r}, got {activation!r}"
        )
    formula = _activation(activation, activation_alpha, activation_up_bias, activation_clamp)
    operation = sym_buffer._operation(l1_weights, l2_weights, formula)
    if len(y) > sym_buffer.num_max_tokens_per_rank:
        raise ValueError(
            f"y: expected at most the buffer's {sym_buffer.num_max_tokens_per_rank} tokens, got"
            f" {len(y)}"
        )
    fields = {name: getattr(sym_buffer, name) for name in ("x", "x_sf", "topk_idx", "topk_weights")}
    rows = {name: field[: len(y)] for name, field in fields.items()}
    run(operation, y=y, **rows, received=cumulative_local_expert_recv_stats)


@cache
def _activation(
    name: str, alpha: float | None = None, up_bias: float | None = None, clamp: float | None = None
) -> Activation:
    if name not in ("swiglu", "swigluoai"):
        raise ValueError(f"activation: expected 'swiglu' or 'swigluoai', got {name!r}")
    given: dict[str, Any] = {"alpha": alpha, "up_bias": up_bias, "clamp": clamp}
    options = {key: value for key, value in given.items() if value is not None}
    # There, an infinite clamp is the way to have none.
    if clamp == float("inf"):
        options["clamp"] = None
    return Activation(name, **options)
