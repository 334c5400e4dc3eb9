"""Loads the plug-in as SGLang does, and makes this process a world of one rank."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

os.environ |= {"MOEFUSE_ENABLE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
os.environ |= {"SGLANG_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
# SGLang would import some 200 models to find one.
_models = {path.stem for path in Path(find_spec("sglang").origin).parent.glob("srt/models/*.py")}
_unused = _models - {"deepseek_v2", "gpt_oss", "qwen3_moe"}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(_unused)

_RANKS = "tp", "pp", "attn_tp", "attn_dp", "attn_cp", "attn_dcp", "moe_tp", "moe_ep", "moe_dp"


@pytest.fixture(scope="session")
def _world(tmp_path_factory):
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_parallel

    from harness import DEVICE, do_without_a_gpu, settings

    load_plugins()
    if DEVICE.type == "cpu":
        do_without_a_gpu()
    # The scheduler publishes these when it starts.
    get_parallel()._overrides |= {"attn_dp_size": 1, **{f"{kind}_rank": 0 for kind in _RANKS}}
    store = f"file://{tmp_path_factory.mktemp('world')}/store"
    with settings():
        init_distributed_environment(1, 0, store, local_rank=0, backend="gloo")
        initialize_model_parallel()
        yield


@pytest.fixture
def engine(_world):
    from harness import settings

    with settings():
        yield
