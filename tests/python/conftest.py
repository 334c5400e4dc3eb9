import pytest

from small_layer import needs_gpu, to_numpy


def on_cpu(tensor):
    return tensor.clone()


def on_cuda(tensor):
    return tensor.cuda()


@pytest.fixture(
    params=[
        pytest.param(to_numpy, id="numpy"),
        pytest.param(on_cpu, id="torch"),
        pytest.param(on_cuda, id="torch-cuda", marks=needs_gpu),
    ]
)
def place(request):
    """Copies a PyTorch CPU tensor to each framework and device in turn."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param
