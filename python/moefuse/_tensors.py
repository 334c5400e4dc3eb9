"""Hands tensors of any framework to the C++ library."""

from collections.abc import Callable
from typing import Any

import tvm_ffi

from moefuse import _mps
from moefuse._frameworks import Torch, direct, framework_of
from moefuse._native import native


def borrow(name: str, tensor: Any) -> tvm_ffi.Tensor | None:
    """A view that keeps a weight's memory alive."""
    if tensor is None:
        return None
    if _mps.holds(tensor):
        raise ValueError(
            f"{name}: expected a tensor on the CPU or a CUDA device, got one on mps, where the "
            "expert GEMMs stay with PyTorch. Move it to the CPU with .cpu()"
        )
    try:
        return framework_of(tensor, name).borrow(tensor)
    except (BufferError, RuntimeError) as error:
        raise _not_exported(name, error) from error


def dtype_name(dtype: Any) -> str:
    """Of a name, or of any framework's dtype."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def output_for(x: Any, out: Any) -> Any:
    """`out` if it can be written, or without one a new tensor like `x`."""
    if out is None:
        return framework_of(x, "x").empty_like(x)
    require_writable("out", out)
    return out


def require_writable(name: str, tensor: Any) -> None:
    if not framework_of(tensor, name).can_write(tensor):
        kind = type(tensor).__name__
        raise ValueError(f"{name}: expected a writable tensor, got a read-only {kind}")


def empty_choice(name: str, tokens: Any, top_k: int, id_dtype: str = "int32") -> tuple[Any, Any]:
    """Ids and weights for the rows of `tokens`, in its framework."""
    framework = framework_of(tokens, name)
    shape = (*tokens.shape[:-1], top_k)
    return framework.empty(tokens, shape, id_dtype), framework.empty(tokens, shape, "float32")


def run(function: Callable[..., None], **tensors: Any) -> None:
    """Calls `function` with the tensors in order, on the first one's current stream."""
    if all(tensor is None or type(tensor) in direct for tensor in tensors.values()):
        try:
            function(*tensors.values())
        except RuntimeError:
            # Names the tensor, if any, that could not cross.
            for name, tensor in tensors.items():
                borrow(name, tensor)
            raise
        return

    name, first = next(iter(tensors.items()))
    framework = framework_of(first, name)
    device_type, index = first.__dlpack_device__()
    if device_type != tvm_ffi.DLDeviceType.kDLCUDA:
        function(*(_export(name, tensor, None) for name, tensor in tensors.items()))
        return

    stream = framework.current_stream(first)
    exported = [_export(name, tensor, stream or None) for name, tensor in tensors.items()]
    native.set_on_pytorch_stream(isinstance(framework, Torch))
    try:
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", index), stream or 0):
            function(*exported)
            if stream is None:
                native.wait(exported[0])
    finally:
        native.set_on_pytorch_stream(True)


def _export(name: str, tensor: Any, stream: int | None) -> tvm_ffi.Tensor | None:
    if tensor is None:
        return None
    framework = framework_of(tensor, name)
    try:
        # A tensor on the wrong device gets as far as the library, whose error names both devices.
        on_cuda = tensor.__dlpack_device__()[0] == tvm_ffi.DLDeviceType.kDLCUDA
        return framework.export(tensor, stream if on_cuda else None)
    except (BufferError, RuntimeError) as error:
        raise _not_exported(name, error) from error


def _not_exported(name: str, error: Exception) -> ValueError:
    reason = str(error).partition("\n")[0]
    return ValueError(f"{name}: expected a tensor that DLPack can export, got: {reason}")
