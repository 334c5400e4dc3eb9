import numpy as np
import pytest
import torch

import moefuse
from small_layer import (
    ROUTING,
    E,
    H,
    K,
    make_experts,
    make_layer,
    make_weights,
    needs_gpu,
    same,
    to_numpy,
    tokens,
)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(3, H - 1), rf"x: .*{H}.* got \[3, {H - 1}\]"),
        (torch.zeros(H), rf"x: .* got \[{H}\]"),
        (torch.zeros(()), r"x: .* got \[\]"),
        (torch.zeros(1, 1, 1, 1, H), "x: expected at most 4 axes, got 5"),
        (torch.zeros(3, H, dtype=torch.float64), "x: .*float32.* got float64"),
        (torch.zeros(3, H, dtype=torch.int32), "x: .*float32.* got int32"),
    ],
)
def test_bad_x(place, x, message):
    layer = make_layer(make_weights(place))
    with pytest.raises(ValueError, match=message):
        layer(place(x))


def test_bad_strides(place):
    layer = make_layer(make_weights(place))
    with pytest.raises(ValueError, match=r"x: .*strides"):
        layer(place(torch.zeros(3, 2 * H))[:, ::2])
    with pytest.raises(ValueError, match=r"x: .*shape \[2, 2, 256\] and strides \[768, 256, 1\]"):
        layer(place(torch.zeros(2, 3, H))[:, :2])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[0.0] * H], "x: .*DLPack, got list"),
        (None, "x: .*DLPack, got NoneType"),
        (np.zeros((3, H), ">f4"), "x: .*byte order"),
        (torch.zeros(3, H, device="meta"), "x: .*meta"),
        (torch.zeros(3, H).to_sparse(), "x: .*DLPack"),
    ],
)
def test_x_that_dlpack_cannot_carry(x, message):
    layer = make_layer(make_weights())
    layer(tokens(1))
    for call in (layer, layer.route):
        with pytest.raises(ValueError, match=message):
            call(x)


def test_bad_out_is_left_alone(place):
    layer, x = make_layer(make_weights(place)), place(tokens(6))
    for source, wrong in [(x, tokens(5)), (x.reshape(2, 3, H), tokens(6).view(3, 2, H))]:
        out = place(wrong)
        with pytest.raises(ValueError, match="out: expected"):
            layer(source, out=out)
        assert same(out, wrong)


@pytest.mark.parametrize("x", [tokens(3), to_numpy(tokens(3))], ids=["torch", "numpy"])
def test_read_only_out(x):
    out = to_numpy(tokens(3))
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"out: .*read-only"):
        make_layer(make_weights())(x, out=out)


def test_bad_choice(place):
    experts, x = make_experts(make_weights(place)), place(tokens(3))
    ids, shares = place(torch.zeros(3, K, dtype=torch.int32)), place(torch.ones(3, K))
    with pytest.raises(ValueError, match=r"ids: .* got float32"):
        experts(x, shares, shares)
    with pytest.raises(ValueError, match=r"weights: .* got \[2, 2\]"):
        experts(x, ids, shares[:2])
    with pytest.raises(ValueError, match=r"weights: .* got None"):
        experts(x, ids, None)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gate_up", None, "gate_up: .* got None"),
        ("down", "weights.bin", "down: .* got str"),
        ("down_scale", None, "down_scale: expected"),
        ("gate_up_scale", torch.ones(E, 3, 1), r"gate_up_scale: .* got \[8, 3, 1\]"),
        ("router_weight", torch.ones(E + 1, H), r"router_weight: .* got \[9, 256\]"),
        ("router_weight", torch.ones(E, H, device="meta"), "router_weight: .*meta"),
        ("selection_bias", np.zeros(E), "selection_bias: .* got float64"),
    ],
)
def test_bad_weight(name, value, message):
    with pytest.raises(ValueError, match=message):
        make_layer(make_weights() | {name: value})


def test_objects_of_the_wrong_class():
    weights = make_weights()
    router, experts = weights["router_weight"], make_experts(weights)
    with pytest.raises(ValueError, match=r"activation: .*Activation, got str"):
        make_experts(weights, activation="swiglu")
    with pytest.raises(ValueError, match=r"routing: .*Routing, got int"):
        moefuse.route(torch.zeros(1, E), K)
    with pytest.raises(ValueError, match=r"experts: .*Experts, got NoneType"):
        moefuse.Layer(router, ROUTING, None)
    with pytest.raises(ValueError, match="shared"):
        moefuse.Layer(router, ROUTING, experts, shared=experts)


def test_from_pretrained(tmp_path):
    with pytest.raises(OSError, match="missing"):
        moefuse.Layer.from_pretrained(tmp_path / "missing")
    with pytest.raises(OSError, match=r"config\.json"):
        moefuse.Layer.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"device: .* got 'tpu'"):
        moefuse.Layer.from_pretrained(tmp_path, device="tpu")
    with pytest.raises(RuntimeError, match="cuda:99"):
        moefuse.Layer.from_pretrained(tmp_path, device=torch.device("cuda", 99))
    with pytest.raises(ValueError, match=r"group: expected a .*process group.* got object"):
        moefuse.Layer.from_pretrained(tmp_path, group=object())


@needs_gpu
def test_tensors_on_two_devices():
    weights = make_weights(torch.Tensor.cuda)
    with pytest.raises(ValueError, match=r"x: .*cuda:0.* got .*cpu"):
        make_layer(weights)(tokens(3))
    with pytest.raises(ValueError, match=r"down: .*cuda:0.* got .*cpu"):
        make_layer(weights | {"down": weights["down"].cpu()})
