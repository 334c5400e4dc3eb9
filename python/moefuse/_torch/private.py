"""Every use of PyTorch's private interfaces, each with the gain that earns it its place."""

from torch.autograd import forward_ad


def may_have_tangents() -> bool:
    """Saves asking each tensor, with `unpack_dual`."""
    return forward_ad._current_level >= 0
