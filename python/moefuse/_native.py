"""The C++ library. python/native/module.cpp defines its functions."""

import sys
from pathlib import Path

import tvm_ffi

# tvm-ffi knows the other exceptions that the library raises.
tvm_ffi.register_error("OSError", OSError)

LIBRARY = Path(__file__).parent / "lib" / "moefuse_python.so"
native = tvm_ffi.load_module(LIBRARY)

# tvm-ffi has imported PyTorch if it is installed.
if sys.modules.get("torch") is not None:
    from moefuse._torch.private import allocator_functions

    if _functions := allocator_functions():
        native.use_pytorch_scratch(*_functions)
