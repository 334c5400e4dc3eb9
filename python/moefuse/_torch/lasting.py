"""The few small buffers that kept layers need beside their weights."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor


def lasting(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype, owner: int = 0) -> Tensor:
    """Memory on the device of `like`. On a GPU, the same arguments give the same memory."""
    if like.is_cuda:
        return _on_gpu(like.device, shape, dtype, owner)
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=like.device)


# Never freed, since a CUDA graph or another stream may use it after its layer has gone.
@cache
def _on_gpu(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype, owner: int) -> Tensor:
    allocate = partial(torch.empty, shape, dtype=dtype, device=device)
    if torch.cuda.is_current_stream_capturing():
        with torch.inference_mode(False):
            return allocate()
    # `torch.compile` warms a CUDA graph up with this thread's allocations in the graph's pool, and
    # fails if one of them stays.
    with ThreadPoolExecutor(1) as thread:
        tensor = thread.submit(allocate).result()
    # Work on that thread's stream may still be using the memory.
    torch.cuda.synchronize(device)
    return tensor
