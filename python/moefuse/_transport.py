"""torch.distributed's collectives and symmetric memory, as the library takes them."""

import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import tvm_ffi

from moefuse._torch import private

# Ctrl-C can strike as a callback starts, before its own `try`.
tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)

# The groups on which a call failed part of the way, each with that failure. Their ranks' exchanges
# no longer pair up, whichever layer makes the next one.
_out_of_step: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


class Transport:
    """What the library calls back to. Buffers cross as their addresses."""

    def __init__(self, group: dist.ProcessGroup, device: str, timeout: float) -> None:
        if not (isinstance(timeout, int | float) and 0 < timeout < float("inf")):
            raise ValueError(f"timeout: expected a number of seconds above 0, got {timeout!r}")
        self.group, self.device, self.timeout = group, torch.device(device), timeout
        self._buffers: dict[int, torch.Tensor] = {}
        self._exchange: dist.Work | None = None
        self._failure: BaseException | None = None

    def arguments(self) -> tuple[Any, ...]:
        on_gpu = self.device.type == "cuda"
        stream = torch.cuda.current_stream(self.device).cuda_stream if on_gpu else 0
        return self._remembering(self._allocate), self._remembering(self._all_to_all), stream

    def check(self) -> None:
        if self.group in _out_of_step:
            raise RuntimeError(
                f"an earlier call on rank {self.group.rank()} did not finish, so the ranks are out "
                "of step; make a new group, and new layers on it. That call raised "
                + _out_of_step[self.group]
            )

    def guarded(
        self, function: Callable[..., Any], check: Callable[[], None] = lambda: None
    ) -> Callable[..., Any]:
        """A function of the library that may call back, with the callbacks' own exceptions.

        `check` raises RuntimeError if the library has left a call unfinished.
        """

        def call(*arguments: Any) -> Any:
            self.check()
            try:
                return function(*arguments)
            except BaseException as error:
                failure = self._failure if isinstance(error, RuntimeError) else None
                if self._failure is not None or _raises(check):
                    _out_of_step[self.group] = repr(failure or error)
                if failure is None:
                    raise
                raise failure from None
            finally:
                self._buffers.clear()
                self._failure = None

        return call

    def agree(self, shard: Callable[..., Any], settings: str) -> None:
        """Returns when every rank has come with the same layer and settings."""
        self.guarded(shard)("agree", *self.arguments(), settings)

    def _remembering(self, callback: Callable[..., int]) -> Callable[..., int]:
        def call(*arguments: int) -> int:
            try:
                return callback(*arguments)
            except BaseException as failure:
                # Raising would run tvm-ffi's Python code, which loses a pending Ctrl-C.
                self._failure = failure
                return -1

        return call

    def _allocate(self, size: int) -> int:
        buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._buffers[buffer.data_ptr()] = buffer
        return buffer.data_ptr()

    def _all_to_all(self, send: int, receive: int, *sizes: int) -> int:
        sent, received = list(sizes[: self.group.size()]), list(sizes[self.group.size() :])
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=self.timeout)
        buffers = self._buffers[receive][: sum(received)], self._buffers[send][: sum(sent)]
        # One that fails is kept. Gloo's thread is still in it, and if that thread were to free the
        # tensors while Python exits, the process would abort.
        self._exchange = self.group.alltoall_base(*buffers, received, sent, options)
        self._exchange.wait(options.timeout)
        self._exchange = None
        return 0


def _raises(check: Callable[[], None]) -> bool:
    try:
        check()
    except RuntimeError:
        return True
    return False


class SymmetricBuffer:
    """The fast path's memory on every rank."""

    # Layers of one size share it.
    _in_use: ClassVar[weakref.WeakValueDictionary[object, "SymmetricBuffer"]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, transport: Transport, size: int, max_tokens: int) -> None:
        symmetric = private.symmetric_memory()
        self._transport, self._max_tokens = transport, max_tokens
        self._memory = symmetric.empty(size, dtype=torch.uint8, device=transport.device)
        self._handle = symmetric.rendezvous(self._memory, transport.group)
        self._memory.zero_()

    @classmethod
    def fitting(
        cls, shard: Callable[..., Any], transport: Transport, max_tokens: int
    ) -> "SymmetricBuffer":
        if transport.device.type != "cuda":
            raise ValueError(f"max_tokens: expected None for a layer on the CPU, got {max_tokens}")
        size = shard("buffer_bytes", max_tokens)
        transport.agree(shard, f"max_tokens {max_tokens}, timeout {transport.timeout:g}")
        key = transport.group, transport.device, transport.timeout, size, max_tokens
        buffer = cls._in_use.get(key)
        # A rank's collector may have freed what the others still hold.
        try:
            transport.agree(shard, f"has a buffer: {buffer is not None}")
        except ValueError:
            buffer = None
        if buffer is None:
            buffer = cls._in_use[key] = cls(transport, size, max_tokens)
        return buffer

    def bind(self, shard: Callable[..., Any]) -> Any:
        """The shard's operation on this memory, which it keeps alive."""
        settings = len(self._memory), self._max_tokens, self._transport.timeout
        operation = shard("on_peers", *settings, lambda: self, *self._handle.buffer_ptrs)
        # By then every rank has zeroed its memory and compiled its kernel.
        if not torch.cuda.is_current_stream_capturing():
            self._transport.agree(shard, "ready")
        return operation
