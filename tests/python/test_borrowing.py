import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from small_layer import make_layer, make_weights, same, to_numpy, tokens, values


def overwrite_freed_memory(weights, device):
    return [torch.full((w.nbytes,), 0x7E, dtype=torch.uint8, device=device) for w in weights * 4]


def test_update_in_place_takes_effect(place):
    weights, x = make_weights(place), place(tokens(5))
    layer = make_layer(weights)
    before = layer(x)
    weights["down_scale"] *= 2
    assert same(layer(x), 2 * values(before))


def test_weights_live_as_long_as_the_layer_and_no_longer():
    weights = make_weights(to_numpy)
    references = [weakref.ref(weight) for weight in weights.values()]
    layer = make_layer(weights)

    del weights
    gc.collect()
    assert all(reference() is not None for reference in references)
    del layer
    assert all(reference() is None for reference in references)


def test_a_call_keeps_neither_input_nor_output():
    layer, x = make_layer(make_weights()), to_numpy(tokens(5))
    references = [weakref.ref(x), weakref.ref(layer(x))]
    del x
    assert all(reference() is None for reference in references)


def test_parameters_that_require_grad(device):
    plain = make_weights(lambda weight: weight.to(device))
    parameters = make_weights(lambda weight: torch.nn.Parameter(weight.to(device)))
    x = tokens(5).to(device)
    y = make_layer(parameters)(x)
    assert not y.requires_grad
    assert same(y, make_layer(plain)(x))


def test_layer_outlives_a_parameters_data(device):
    parameters = make_weights(lambda weight: torch.nn.Parameter(weight.to(device)))
    layer, x = make_layer(parameters), tokens(5).to(device)
    before = layer(x)

    for parameter in parameters.values():
        parameter.data = parameter.data.new_empty(0)
    _held = overwrite_freed_memory(list(make_weights().values()), device)
    assert same(layer(x), before)


def test_inference_mode(device):
    layer = make_layer(make_weights(lambda weight: weight.to(device)))
    with torch.inference_mode():
        y = make_layer(make_weights(lambda weight: weight.to(device)))(tokens(5).to(device))
    assert same(y, layer(tokens(5).to(device)))


def test_read_only_inputs():
    def read_only(tensor):
        array = to_numpy(tensor)
        array.flags.writeable = False
        return array

    y = make_layer(make_weights(read_only))(read_only(tokens(5)))
    assert y.flags.writeable
    assert same(y, make_layer(make_weights())(tokens(5)))


def test_frameworks_mix():
    layer, x = make_layer(make_weights(to_numpy)), tokens(5, dtype=torch.float32)
    out = np.empty(x.shape, np.float32)
    assert layer(x, out=out) is out
    assert same(out, layer(x))
    assert isinstance(layer(x), torch.Tensor)


def test_threads_share_a_layer(place):
    layer = make_layer(make_weights(place))
    inputs = [place(tokens(1 + seed % 7, seed)) for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(layer, inputs))
    assert all(same(y, layer(x)) for x, y in zip(inputs, outputs, strict=True))
