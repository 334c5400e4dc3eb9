"""The one layer that these tests share, since each other one costs a compile on a GPU."""

import ml_dtypes
import numpy as np
import pytest
import torch

import moefuse
from moefuse._native import native

E, K, H, WIDTH = 8, 2, 256, 128
BLOCK = 128
ROUTING = moefuse.Routing(E, K, score="sigmoid", normalize=True, scale=2.5)

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
HAS_OTHER_KERNEL = HAS_GPU and not native.runs_as_hopper(0)
on_hopper = pytest.mark.skipif(HAS_OTHER_KERNEL, reason="only Hopper's kernel has this")

_ML_DTYPES = {torch.bfloat16: ml_dtypes.bfloat16, torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn}


def to_numpy(tensor):
    if tensor.dtype in _ML_DTYPES:
        return tensor.float().numpy().astype(_ML_DTYPES[tensor.dtype])
    return tensor.numpy().copy()


def values(array):
    """Any framework's array as a float64 tensor on the CPU, which holds each value exactly."""
    if isinstance(array, torch.Tensor):
        return array.detach().cpu().double()
    return torch.from_numpy(np.asarray(array).astype(np.float64))


def same(a, b):
    return torch.equal(values(a), values(b))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tokens(count, seed=0, dtype=torch.bfloat16):
    return randn(count, H, seed=100 + seed).to(dtype)


def make_weights(place=torch.clone):
    def scales(*shape, seed):
        return (0.5 + randn(*shape, seed=seed).abs()) / 16

    weights = {
        "router_weight": (randn(E, H, seed=1) / 16).bfloat16(),
        "selection_bias": randn(E, seed=2) / 8,
        "gate_up": randn(E, 2 * WIDTH, H, seed=3).to(torch.float8_e4m3fn),
        "down": randn(E, H, WIDTH, seed=4).to(torch.float8_e4m3fn),
        "gate_up_scale": scales(E, 2 * WIDTH // BLOCK, H // BLOCK, seed=5),
        "down_scale": scales(E, H // BLOCK, WIDTH // BLOCK, seed=6),
    }
    return {name: place(weight) for name, weight in weights.items()}


def make_experts(weights, **options):
    scales = {name: weights[name] for name in ("gate_up_scale", "down_scale")}
    return moefuse.Experts(weights["gate_up"], weights["down"], **scales, **options)


def make_layer(weights):
    return moefuse.Layer(
        weights["router_weight"], ROUTING, make_experts(weights), weights["selection_bias"]
    )
