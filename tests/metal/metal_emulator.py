"""`torch.mps.compile_shader` for CPU tensors, with PyTorch's rules for arguments and grids."""

import ctypes
import re
import subprocess
from types import SimpleNamespace

import torch

from metal_compiler import HERE, compile_library

DTYPES = {
    "float": torch.float32,
    "half": torch.float16,
    "Bf16Bits": torch.bfloat16,
    "int32_t": torch.int32,
}


class Emulator:
    def __init__(self, folder):
        self.fast_math = False
        self.reversed = False
        # The kernel's name, the grid and the threadgroup of each dispatch.
        self.dispatches = []
        self._folder = folder
        self._libraries = {}
        runtime = folder / "lanes.so"
        command = ["c++", "-O2", "-fPIC", "-shared", HERE / "lanes.cpp", "-o", runtime]
        subprocess.run(command, check=True)
        self.dispatch = ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL).emulator_dispatch
        self.dispatch.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 3, ctypes.c_bool]
        self.dispatch.restype = ctypes.c_char_p

    def compile_shader(self, source):
        key = source, self.fast_math
        if key not in self._libraries:
            path = self._folder / f"{len(self._libraries)}.so"
            name, buffers = compile_library(source, path, self.fast_math)
            aliases = dict(re.findall(r"^using (\w+) = (float|half|Bf16Bits);", source, re.M))
            kernel = Kernel(self, name, buffers, aliases, ctypes.CDLL(path).emulated_thread)
            self._libraries[key] = SimpleNamespace(**{name: kernel})
        return self._libraries[key]


class Kernel:
    thread_execution_width = 32
    # Less than real GPUs allow, so that short rows need several threadgroups.
    max_threads_per_threadgroup = 256

    def __init__(self, emulator, name, buffers, aliases, body):
        self._emulator, self._name, self._body = emulator, name, body
        self._buffers, self._aliases = buffers, aliases

    def __call__(self, *arguments, threads, group_size):
        (width, height), (group_width, group_height) = threads, group_size
        assert group_height == 1
        assert group_width <= self.max_threads_per_threadgroup
        self._emulator.dispatches.append((self._name, threads, group_size))
        bound = [self._bind(*pair) for pair in zip(self._buffers, arguments, strict=True)]
        addresses = (ctypes.c_void_p * len(bound))(*(tensor.data_ptr() for tensor in bound))
        body = ctypes.cast(self._body, ctypes.c_void_p)
        order = self._emulator.reversed
        if fault := self._emulator.dispatch(body, addresses, width, height, group_width, order):
            raise RuntimeError(fault.decode())

    def _bind(self, declaration, argument):
        """Metal checks none of this, and would read the bytes as the declared type."""
        if not isinstance(argument, torch.Tensor):
            assert (declaration, type(argument)) == ("constant int64_t&", int)
            return torch.tensor(argument, dtype=torch.int64)
        element = re.fullmatch(r"device (?:const )?(\w+)\*", declaration)[1]
        assert argument.dtype == DTYPES[self._aliases.get(element, element)], declaration
        return argument
