"""These keep vLLM on loopback, and its caches in its environment. It reads them on import."""

import os
import sys

os.environ.update(
    MOEFUSE_ENABLE="1",
    # DeepSeek then has plain attention, which vLLM also has on a CPU.
    VLLM_MLA_DISABLE="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)
os.environ.setdefault("VLLM_CACHE_ROOT", os.path.join(sys.prefix, "vllm-cache"))
