"""Lets calls with only PyTorch's tensors skip Python. See python/native/pytorch/shortcut.cpp."""

import ctypes
import inspect
import sys
from typing import Any

from moefuse._native import LIBRARY, native

_library = ctypes.PyDLL(str(LIBRARY))
_library.moefuse_prepare_shortcut.argtypes = [ctypes.py_object]
_library.moefuse_prepare_shortcut.restype = ctypes.c_bool
_library.moefuse_make_shortcut.argtypes = [ctypes.py_object, ctypes.c_bool, ctypes.c_char_p]
_library.moefuse_make_shortcut.restype = ctypes.py_object


def add_shortcuts(*kinds: Any) -> None:
    """Replaces each class's `__call__`, which stays as `_call_in_python`."""
    # tvm-ffi has imported PyTorch if it is installed.
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        return
    if not _library.moefuse_prepare_shortcut(_parts_of(torch)):
        return
    for kind in kinds:
        method = kind._call_in_python = kind.__call__
        parameters = inspect.signature(method).parameters
        plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters.values()])
        # The form in which a built-in method gives its signature.
        doc = f"__call__(${str(plain)[1:]}\n--\n\n{inspect.getdoc(method)}"
        kind.__call__ = _library.moefuse_make_shortcut(kind, "ids" in parameters, doc.encode())


def _parts_of(torch: Any) -> dict[str, Any]:
    from moefuse._torch.private import shortcut_parts

    parts = {
        "exchange": torch.Tensor.__dlpack_c_exchange_api__,
        "tensor_type": torch.Tensor,
        "empty_like": torch.empty_like,
        "raise_pending": native.raise_pending,
        **shortcut_parts(),
    }
    return {name: part for name, part in parts.items() if part is not None}
