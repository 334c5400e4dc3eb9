import pytest

from command import why_no_gpu
from cuda_libraries import CudaLibraries
from fp8_checkpoint import Fp8Checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return Fp8Checkpoint(tmp_path_factory.mktemp("modèle with spaces"))


@pytest.fixture(scope="session")
def cuda_libraries(tmp_path_factory):
    return CudaLibraries(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(params=["cpu", "cuda"])
def command_device(request):
    if request.param == "cuda" and why_no_gpu():
        pytest.skip(f"needs an NVIDIA GPU: {why_no_gpu()}")
    return request.param
