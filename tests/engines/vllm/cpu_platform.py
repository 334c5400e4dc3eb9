"""Runs the official wheel, which has only GPU kernels, on vLLM's own CPU platform.

These are the few C++ operators that the platform needs, in PyTorch. None computes routed experts.
"""

from itertools import pairwise

import torch


def choose():
    """The entry point."""
    operators = torch.ops._C
    operators.init_cpu_memory_env = operators.get_scheduler_metadata = lambda *arguments: None
    operators.compute_slot_mapping_kernel_impl = slot_mapping
    operators.cpu_attn_reshape_and_cache = store
    operators.cpu_attention_with_kv_cache = attend
    operators.silu_and_mul = silu_and_mul
    # With AMX, linear layers would want packed weights.
    torch.cpu._is_amx_tile_supported = lambda: False
    return "vllm.platforms.cpu.CpuPlatform"


def silu_and_mul(output, rows):
    gate, up = rows.float().chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate) * up)


def slot_mapping(starts, positions, block_table, slots, block_size):
    for request, (start, end) in enumerate(pairwise(starts.tolist())):
        own = positions[start:end]
        slots[start:end] = block_table[request, own // block_size] * block_size + own % block_size


def store(key, value, key_cache, value_cache, slots, *others):
    """A cache is [blocks, heads, block size, width]."""
    blocks, rows = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[blocks, :, rows] = key[: len(slots)]
    value_cache[blocks, :, rows] = value[: len(slots)]


def attend(query, key_cache, value_cache, output, starts, lengths, scale, *others):
    """Causal, with no window or sinks."""
    block_table = others[3]
    for request, length in enumerate(lengths.tolist()):
        start, end = starts[request : request + 2].tolist()
        blocks = block_table[request, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = query[start:end].transpose(0, 1).float()
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)
