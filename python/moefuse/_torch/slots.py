"""A row for each slot that an expert runs, and matrix products over such rows.

Nothing here makes the host wait for a GPU, and no sum depends on the order of atomic additions.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

# The narrowest BF16 matrix whose rows start on multiples of 16 bytes.
_NARROWEST = 8
# Of PyTorch's kernel.
_MOST_GROUPS = 1023


class SlotsByExpert:
    """The T * k slots, sorted by expert.

    Slots that reach no expert come last. Products neither read nor write their rows, which may
    therefore hold anything. A caller that knows there are none saves the host a dozen launches.
    """

    def __init__(self, ids: Tensor, experts: int, all_reach_one: bool) -> None:
        self._shape = ids.shape
        self._is_dead = None if all_reach_one else (ids < 0) | (ids >= experts)
        if self._is_dead is not None:
            ids = ids.masked_fill(self._is_dead, experts)
        # A radix sort takes a pass for each byte of its keys.
        keys = ids.to(torch.int16).flatten()
        self._experts, self._slots = keys.sort(stable=True)
        self._tokens = self._slots // ids.shape[1]
        every = torch.arange(experts, dtype=torch.int16, device=ids.device)
        self._ends = torch.searchsorted(self._experts, every, right=True, out_int32=True)
        rows = torch.arange(keys.shape[0], device=ids.device)
        self._rows = torch.empty_like(rows).scatter_(0, self._slots, rows)

    def of_tokens(self, values: Tensor) -> Tensor:
        """From [T, N]."""
        return values.index_select(0, self._tokens)

    def of_slots(self, values: Tensor) -> Tensor:
        """A column, from [T, k]."""
        return values.flatten().index_select(0, self._slots)[:, None]

    def of_experts(self, values: Tensor) -> Tensor:
        """From [E, N]."""
        return values.index_select(0, self._experts.clamp_max(values.shape[0] - 1).int())

    def to_slots(self, column: Tensor) -> Tensor:
        values = column.index_select(0, self._rows).view(self._shape)
        return values if self._is_dead is None else values.masked_fill_(self._is_dead, 0)

    def to_tokens(self, rows: Tensor) -> Tensor:
        """The sum over each token's slots. This overwrites a row that belongs to no expert."""
        sources = self._rows
        if self._is_dead is not None:
            # If any slot is dead then the last row is, and it stands in for them all as zeros.
            rows[-1:].masked_fill_(self._is_dead.any(), 0)
            sources = sources.masked_fill(self._is_dead.flatten(), rows.shape[0] - 1)
        return rows.index_select(0, sources).view(*self._shape, rows.shape[1]).sum(1)

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row of [S, K] times its expert's matrix of [E, K, N]."""
        return _grouped_product(rows, matrices, self._ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """[E, M, N]: each expert's sum of outer products, from [S, M] and [S, N]."""
        return _grouped_product(left.T, right, self._ends)

    def total(self, rows: Tensor, column: Tensor) -> Tensor:
        """[E, N]: each expert's sum of its rows, times their entries of `column`."""
        return self.outer(rows, column.to(rows.dtype).repeat(1, _NARROWEST))[..., 0]


class EveryToken:
    """The same for a shared expert, whose slots are the tokens."""

    def of_tokens(self, values: Tensor) -> Tensor:
        return values

    of_slots = of_experts = to_slots = to_tokens = of_tokens

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return rows @ matrices[0]

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.T @ right)[None]

    def total(self, rows: Tensor, column: Tensor) -> Tensor:
        return column.to(rows.dtype).T @ rows


def _grouped_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`torch.nn.functional.grouped_mm`, for any device, dtype and alignment."""
    if (
        a.is_cuda
        and a.numel()
        and ends.shape[0] <= _MOST_GROUPS
        and hasattr(functional, "grouped_mm")
    ):
        return functional.grouped_mm(a, b, offs=ends)
    product: Tensor = _product_by_experts(a, b, ends)
    return product


# An operator, so that a tracer does not meet the loop, whose bounds are data.
@torch.library.custom_op("moefuse::product_by_experts", mutates_args=())
def _product_by_experts(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    product = _empty_product(a, b, ends)
    bounds = [0, *ends.tolist()]
    for expert, (start, end) in enumerate(pairwise(bounds)):
        if b.dim() == 2:
            torch.mm(a[:, start:end], b[start:end], out=product[expert])
        elif start < end:
            torch.mm(a[start:end], b[expert], out=product[start:end])
    if b.dim() == 3:
        product[bounds[-1] :] = 0
    return product


def _empty_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((*(ends.shape if b.dim() == 2 else ()), a.shape[0], b.shape[-1]))


_product_by_experts.register_fake(_empty_product)
