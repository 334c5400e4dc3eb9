"""`Experts` on GGUF blocks, against float64 on the weights that the `gguf` package decodes."""

import pickle

import numpy as np
import pytest
import torch
from gguf_blocks import TYPES, format_of, random_weights

import moefuse
import moefuse.nn

E, H, INNER, T = 2, 512, 256, 64
X = np.random.default_rng(0).normal(size=(T, H)).astype(np.float32)
IDS = np.tile(np.arange(E, dtype=np.int32), (T, 1))
WEIGHTS = np.random.default_rng(1).uniform(size=(T, E)).astype(np.float32)


def to_8_bits(rows):
    runs = rows.reshape(-1, 32)
    scale = np.abs(runs).max(axis=1, keepdims=True) / 127
    return (np.rint(runs / scale) * scale).reshape(rows.shape)


def reference(gate, up, down, rounding):
    x = rounding(X.astype(np.float64))
    g, u = x @ gate.mT, x @ up.mT
    return np.einsum("te,eth->th", WEIGHTS, rounding(g / (1 + np.exp(-g)) * u) @ down.mT)


def assert_within_bounds(experts, gate, up, down):
    y = experts(X, IDS, WEIGHTS)
    exact, rounded = (reference(gate, up, down, way) for way in (np.asarray, to_8_bits))
    norm = np.linalg.norm
    assert (norm(y - rounded, axis=1) < 6e-2 * norm(rounded, axis=1)).all()
    assert norm(y - rounded) < 1e-2 * norm(rounded)
    assert norm(y - exact) < 1.1 * norm(rounded - exact)
    for tokens in (1, 3):
        np.testing.assert_array_equal(
            experts(X[:tokens], IDS[:tokens], WEIGHTS[:tokens]), y[:tokens]
        )


def blocks_of(first, last):
    return random_weights(first, (E, 2 * INNER, H), 2)[0], random_weights(last, (E, H, INNER), 3)[0]


@pytest.mark.parametrize("name", TYPES)
def test_each_type_meets_the_bounds(name):
    gate_up, both = random_weights(name, (E, 2 * INNER, H), 2)
    down, down_values = random_weights(name, (E, H, INNER), 3)
    experts = moefuse.Experts(gate_up, down, format=format_of(name))
    assert_within_bounds(experts, *np.split(both, 2, axis=1), down_values)


@pytest.mark.parametrize("formats", [("iq2_xxs", "q2_k"), ("q3_k", "q5_0", "iq4_xs")])
def test_each_projection_may_have_its_own_type(formats):
    names = [formats[i].upper() for i in (0, -2, -1)]
    shapes = [(E, INNER, H), (E, INNER, H), (E, H, INNER)]
    (gate, up, down), values = zip(*map(random_weights, names, shapes, range(3)), strict=True)
    assert_within_bounds(moefuse.Experts(gate, down, up=up, format=formats), *values)


def test_a_projection_may_be_unquantised():
    gate_up, both = random_weights("Q4_K", (E, 2 * INNER, H), 2)
    down = random_weights("Q8_0", (E, H, INNER), 3)[1]
    y = moefuse.Experts(gate_up, down.astype(np.float32), format=("q4_k", None))(X, IDS, WEIGHTS)
    exact = reference(*np.split(both, 2, axis=1), down, np.asarray)
    assert np.linalg.norm(y - exact) < 2e-2 * np.linalg.norm(exact)


def test_views_and_copies_give_the_same_bits():
    gate_up, down = blocks_of("Q5_1", "IQ3_S")
    experts = moefuse.Experts(gate_up, down, format=("q5_1", "iq3_s"))
    gate, up = torch.from_numpy(gate_up).chunk(2, 1)
    apart = moefuse.Experts(gate, torch.from_numpy(down), up=up, format=("q5_1", "iq3_s"))
    for other in (apart, pickle.loads(pickle.dumps(experts))):
        np.testing.assert_array_equal(other(X, IDS, WEIGHTS), experts(X, IDS, WEIGHTS))


def test_a_module_runs_forward_and_refuses_to_run_backward():
    experts = moefuse.Experts(*blocks_of("Q4_K", "Q6_K"), format=("q4_k", "q6_k"))
    layer = moefuse.Layer(X[:E].copy(), moefuse.Routing(E, 1), experts)
    y = moefuse.nn.MoE(layer)(torch.from_numpy(X))
    np.testing.assert_array_equal(y.detach(), layer(X))
    with pytest.raises(RuntimeError, match="no backward pass through GGUF blocks"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "q6_k"}, "gate_up: expected rows of whole q6_k blocks of 210 bytes, got shape"),
        ({"format": "Q4_K"}, "format: expected .*q4_k.* or None, got 'Q4_K'"),
        ({"format": ()}, r"format: expected \(gate_up, down\)"),
        ({"format": ("q4_k",) * 3}, "with `up` also"),
        ({"format": ("q4_k", "int4")}, "expected a tuple to hold GGUF formats or None, got 'int4'"),
        ({"format": ("q4_k", None)}, "down: expected floating-point weights, or a format"),
        ({"down": np.zeros((E, H, 144), np.int8)}, "down: expected q4_k blocks in uint8, got int8"),
        ({"down": np.zeros((E, H, 150), np.uint8)[..., :144]}, "down: expected rows of whole"),
        ({"down": np.zeros((H, 144), np.uint8)}, r"down: expected .*\[E, rows, bytes\]"),
        ({"gate_up_scale": np.ones((E, 1, 1), np.float32)}, "gate_up_scale: expected none"),
    ],
)
def test_what_does_not_fit_is_refused(change, message):
    gate_up, down = blocks_of("Q4_K", "Q4_K")
    with pytest.raises(ValueError, match=message):
        moefuse.Experts(**{"gate_up": gate_up, "down": down, "format": "q4_k"} | change)
