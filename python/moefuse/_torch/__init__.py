"""The layer as a stateless PyTorch operator. docs/pytorch.md describes it."""

from moefuse._torch.operator import Result, moe, route
from moefuse._torch.spec import ExpertsOptions, describe

__all__ = ["ExpertsOptions", "Result", "describe", "moe", "route"]
