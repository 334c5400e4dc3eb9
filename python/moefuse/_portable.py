"""Carries a constructor's arguments through a copy or a pickle.

Pickles name the functions at the end, so those keep their place and their parameters.
"""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import tvm_ffi

from moefuse._native import native


@dataclass
class Portable:
    """It comes out of a deep copy or a pickle as the value itself."""

    value: Any

    @staticmethod
    def open(value: Any) -> Any:
        """A shallow copy hands it over unopened."""
        return value.value if isinstance(value, Portable) else value

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if isinstance(self.value, tvm_ffi.Tensor):
            return _tensor_from_bytes(*_describe(self.value))
        return copy.deepcopy(self.value, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        value, torch = self.value, sys.modules.get("torch")
        if isinstance(value, tvm_ffi.Tensor):
            return _tensor_from_bytes, _describe(value)
        # PyTorch pickles its 8-bit floating-point tensors, but cannot read them back.
        if torch and isinstance(value, torch.Tensor) and value.element_size() == 1:
            return _view, (value.detach().view(torch.uint8), value.dtype)
        return _itself, (value,)


def _describe(tensor: tvm_ffi.Tensor) -> tuple[Any, ...]:
    """One of the library's own, as a loaded layer has them."""
    is_transposed = tensor.shape[-1] > 1 and tensor.strides[-1] != 1
    on_gpu = tensor.device.dlpack_device_type() == tvm_ffi.DLDeviceType.kDLCUDA
    device = f"cuda:{tensor.device.index}" if on_gpu else "cpu"
    dtype = "".join(tensor.dtype)
    return bytes(native.tensor_bytes(tensor)), dtype, device, is_transposed, *tensor.shape


def _tensor_from_bytes(*description: Any) -> Any:
    return native.tensor_from_bytes(*description)


def _view(tensor: Any, dtype: Any) -> Any:
    return tensor.view(dtype)


def _itself(value: Any) -> Any:
    return value
