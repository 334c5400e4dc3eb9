"""JAX and CuPy give the bits that PyTorch does."""

import numpy as np
import pytest
import torch

from small_layer import make_layer, make_weights, needs_gpu, same, to_numpy, tokens


@pytest.fixture
def to_jax(device, monkeypatch):
    # JAX would otherwise reserve three quarters of the GPU's memory.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    return lambda tensor: jax.device_put(to_numpy(tensor), jax.devices(device)[0])


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_jax(device, to_jax):
    reference = make_layer(make_weights(lambda weight: weight.to(device)))
    layer, x = make_layer(make_weights(to_jax)), to_jax(tokens(5))
    y, other, (ids, _) = layer(x), layer(to_jax(tokens(5, seed=1))), layer.route(x)

    assert (type(y), y.dtype, y.device) == (type(x), x.dtype, x.device)
    assert (type(ids), ids.dtype) == (type(x), np.int32)
    assert same(y, reference(tokens(5).to(device)))
    assert same(other, reference(tokens(5, seed=1).to(device)))
    assert same(ids, reference.route(tokens(5).to(device))[0])


def test_jax_arrays_are_read_only(to_jax):
    layer, x = make_layer(make_weights(to_jax)), to_jax(tokens(5))
    with pytest.raises(ValueError, match=r"out: .*read-only"):
        layer(x, out=x)


@needs_gpu
def test_cupy_on_its_current_stream(cupy):
    weights, source = make_weights(torch.Tensor.cuda), tokens(5, dtype=torch.float16)
    expected = make_layer(weights)(source.cuda()).cpu()
    scales = {
        name: cupy.asarray(weights[name].cpu().numpy()) for name in weights if "scale" in name
    }
    layer = make_layer(weights | scales)
    late, x = cupy.asarray(source.numpy()), cupy.zeros(tuple(source.shape), cupy.float16)
    torch.cuda.synchronize()

    with cupy.cuda.Stream(non_blocking=True) as stream:
        layer(x)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(100_000_000)
        cupy.copyto(x, late)
        y = layer(x)
        assert isinstance(y, cupy.ndarray)
        assert same(y.get(), expected)
        assert same(layer(x, out=x).get(), expected)
