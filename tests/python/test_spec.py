import dataclasses
import pickle

import pytest

from moefuse import Activation, Routing

NO_CAPS = (None, None)


def test_routing_defaults():
    assert Routing(256, 6) == Routing(256, 6, "softmax", False, 0.0, 0.0, 1.0, 1, 1, 2)


@pytest.mark.parametrize(
    ("activation", "fields"),
    [
        (Activation(), ("swiglu", 1.0, 0.0, None, False, *NO_CAPS)),
        (Activation(clamp=10, clamp_after=True), ("swiglu", 1.0, 0.0, 10, True, *NO_CAPS)),
        (Activation("swigluoai"), ("swigluoai", 1.702, 1.0, 7.0, False, *NO_CAPS)),
        (Activation("swigluoai", alpha=1.0), ("swigluoai", 1.0, 1.0, 7.0, False, *NO_CAPS)),
        (
            Activation("swigluoai", up_bias=0.0, clamp=None),
            ("swigluoai", 1.702, 0.0, None, False, *NO_CAPS),
        ),
        (Activation("situ", up_cap=None), ("situ", 1.0, 0.0, None, False, 4.0, None)),
    ],
)
def test_arguments_left_out_follow_the_name(activation, fields):
    assert dataclasses.astuple(activation) == fields


@pytest.mark.parametrize("spec", [Routing(8, 2, "sigmoid"), Activation("swigluoai")])
def test_specs_are_values(spec):
    assert pickle.loads(pickle.dumps(spec)) == spec
    assert hash(dataclasses.replace(spec)) == hash(spec)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(spec, dataclasses.fields(spec)[0].name, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 9}, "top_k: .* got 9"),
        ({"top_k": 2.0}, "top_k: .*integer, got 2.0"),
        ({"top_k": 2**32 + 2}, "top_k: .* got 4294967298"),
        ({"score": "tanh"}, "score: .*sigmoid.* got 'tanh'"),
        ({"score": None}, "score: .* got None"),
        ({"normalize": "no"}, "normalize: .* got 'no'"),
        ({"scale": float("nan")}, "scale: .* got nan"),
        ({"num_groups": 3}, "num_groups: .* got 3"),
    ],
)
def test_bad_routing(options, message):
    with pytest.raises(ValueError, match=message):
        Routing(**{"num_experts": 8, "top_k": 2, **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "gelu"}, "activation: .*swiglu.* got 'gelu'"),
        ({"alpha": "1"}, "alpha: .* got '1'"),
        ({"name": "geglu", "clamp": 7}, "clamp: .*swiglu.* got geglu"),
        ({"clamp": -1}, "clamp: .* got -1"),
    ],
)
def test_bad_activation(options, message):
    with pytest.raises(ValueError, match=message):
        Activation(**options)
