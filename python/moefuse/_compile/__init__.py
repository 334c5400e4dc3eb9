"""The back end of `torch.compile(model, backend="moefuse")`. The planner is in C++."""

from moefuse._compile.rewrite import backend

__all__ = ["backend"]
