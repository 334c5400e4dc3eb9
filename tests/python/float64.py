"""The small layer in float64, to show that each argument reaches its place in the library."""

import torch

from small_layer import BLOCK, ROUTING, K, values


def choice(logits, selection_bias):
    scores = values(logits).sigmoid()
    ids = (scores + values(selection_bias)).topk(K).indices
    chosen = scores.gather(1, ids)
    return ids, ROUTING.scale * chosen / chosen.sum(1, keepdim=True)


def swiglu(gate, up):
    return gate * gate.sigmoid() * up


def through_fp8(rows):
    """What the GPU's activations lose, in groups of 128 along the last axis."""
    groups = rows.unflatten(-1, (-1, BLOCK))
    scale = groups.abs().amax(-1, keepdim=True) / 448
    return ((groups / scale).to(torch.float8_e4m3fn).double() * scale).flatten(-2)


def experts(weights, x, ids, shares, activation=swiglu, rounding=torch.clone):
    def project(name, rows):
        scale = values(weights[f"{name}_scale"])
        matrix = values(weights[name]) * torch.kron(scale, torch.ones(1, BLOCK, BLOCK))
        bias = values(weights[f"{name}_bias"])[ids] if f"{name}_bias" in weights else 0
        return torch.einsum("tkoi,tki->tko", matrix[ids], rounding(rows)) + bias

    gate, up = project("gate_up", values(x)[:, None].expand(-1, ids.shape[1], -1)).chunk(2, -1)
    return (values(shares)[..., None] * project("down", activation(gate, up))).sum(1)


def worst_error(actual, expected):
    """The largest relative L2 error of any token."""
    return ((values(actual) - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
