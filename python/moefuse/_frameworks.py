"""What DLPack leaves to each framework: allocating a result, and naming the current stream."""

import sys
from typing import Any

import tvm_ffi

from moefuse._native import native

# As the `stream` of `__dlpack__`.
_NO_ORDERING = -1


class Framework:
    """A library that follows the array API standard, such as JAX, whose streams are hidden."""

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        namespace = like.__array_namespace__()
        return namespace.empty(shape, dtype=getattr(namespace, dtype), device=like.device)

    def empty_like(self, like: Any) -> Any:
        return like.__array_namespace__().empty(like.shape, dtype=like.dtype, device=like.device)

    def current_stream(self, like: Any) -> int | None:
        """The stream of a CUDA tensor. With None, a call waits for its own work."""
        return None

    def export(self, tensor: Any, stream: int | None) -> tvm_ffi.Tensor:
        """`tensor`, ready to be read on `stream`. None is the CPU, or the default stream."""
        return tvm_ffi.from_dlpack(tensor.__dlpack__(stream=stream))

    def borrow(self, tensor: Any) -> tvm_ffi.Tensor:
        """`tensor`, to be kept."""
        return self.export(tensor, None)

    def can_write(self, tensor: Any) -> bool:
        return False


class Torch(Framework):
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return like.new_empty(shape, dtype=getattr(self._torch, dtype))

    def empty_like(self, like: Any) -> Any:
        return self._torch.empty_like(like)

    def current_stream(self, like: Any) -> int:
        return int(self._torch.cuda.current_stream(like.device).cuda_stream)

    def export(self, tensor: Any, stream: int | None) -> tvm_ffi.Tensor:
        return tvm_ffi.from_dlpack(tensor.detach().__dlpack__(stream=stream))

    def borrow(self, tensor: Any) -> tvm_ffi.Tensor:
        return tvm_ffi.from_dlpack(tensor.detach())

    def can_write(self, tensor: Any) -> bool:
        return True


class NumPy(Framework):
    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return sys.modules["numpy"].empty(shape, dtype)

    def empty_like(self, like: Any) -> Any:
        return self.empty(like, like.shape, like.dtype)

    def export(self, tensor: Any, stream: int | None) -> tvm_ffi.Tensor:
        # The dtypes of ml_dtypes have no DLPack export, so they cross as integers.
        if tensor.dtype.type.__module__ == "ml_dtypes":
            bits = self.export(tensor.view(f"u{tensor.itemsize}"), stream)
            typed: tvm_ffi.Tensor = native.reinterpret(bits, tensor.dtype.name)
            return typed
        if self.can_write(tensor):
            return super().export(tensor, stream)
        # Only a versioned capsule can carry a read-only array.
        return tvm_ffi.from_dlpack(tensor.__dlpack__(max_version=(1, 0)))

    def can_write(self, tensor: Any) -> bool:
        return bool(tensor.flags.writeable)


class CuPy(NumPy):
    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype)

    def current_stream(self, like: Any) -> int:
        with like.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    def borrow(self, tensor: Any) -> tvm_ffi.Tensor:
        return self.export(tensor, _NO_ORDERING)

    def can_write(self, tensor: Any) -> bool:
        return True


_KNOWN = (("torch", "Tensor", Torch), ("numpy", "ndarray", NumPy), ("cupy", "ndarray", CuPy))
_frameworks: dict[type, Framework] = {}

# The types that tvm-ffi reads through DLPack's C exchange interface, which also gives it their
# stream. Filled as they are met. The interface has an allocator too, but PyTorch cannot resize
# the tensors that come from it, and `record_stream` ignores them.
direct: set[type] = set()


def framework_of(tensor: Any, name: str) -> Framework:
    kind = type(tensor)
    if kind not in _frameworks:
        if not hasattr(kind, "__dlpack__"):
            raise ValueError(f"{name}: expected a tensor that supports DLPack, got {kind.__name__}")
        _frameworks[kind] = _identify(kind)
        if isinstance(_frameworks[kind], Torch):
            direct.add(kind)
    return _frameworks[kind]


def _identify(kind: type) -> Framework:
    for module, base, framework in _KNOWN:
        if issubclass(kind, getattr(sys.modules.get(module), base, ())):
            return framework()
    return Framework()
