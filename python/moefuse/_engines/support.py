"""Whether the library can run a layer, asked before the engine has made its weights."""

import torch

from moefuse._engines import Declined
from moefuse._engines.weights import Recipe

_AMPERE = (8, 0)
_MAX_EXPERTS = 1024
_MAX_TOP_K = 32
_HIDDEN_MULTIPLE = 32


def require_support(
    recipe: Recipe, device_type: str, experts: int, top_k: int, hidden: int
) -> None:
    """Raises `Declined` for what docs/limits.md rules out. A GPU is PyTorch's current one."""
    if device_type == "cuda" and torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability()
        if (major, minor) < _AMPERE:
            raise Declined(f"a GPU of compute capability {major}.{minor}")
        if recipe.format == "fp32":
            raise Declined("float32 weights on a GPU")
    elif device_type != "cpu":
        raise Declined("a device that is no NVIDIA GPU or CPU")
    if experts > _MAX_EXPERTS:
        raise Declined(f"more than {_MAX_EXPERTS} experts")
    if top_k > _MAX_TOP_K:
        raise Declined(f"more than {_MAX_TOP_K} experts for each token")
    if hidden % _HIDDEN_MULTIPLE != 0:
        raise Declined(f"a hidden width that is no multiple of {_HIDDEN_MULTIPLE}")
