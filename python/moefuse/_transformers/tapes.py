"""What a module holds while its routing is recorded or replayed. `routes` is the public side.

A tape serves the thread that opened it. A call within a backward pass is a checkpoint's
recomputation, which adds nothing to a record and consumes nothing of a replay.
"""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moefuse._torch import private

# A recomputed input differs from the first by rounding at most, and another input by far more.
_SAME_INPUT = 0.05
_SAMPLED_COLUMNS = 16

_lock = threading.RLock()


def _caller() -> tuple[int, bool]:
    return threading.get_ident(), private.running_node() is not None


@dataclass(eq=False)
class Recording:
    """One block's part in one `record_routing`."""

    name: str
    routes: dict[str, Tensor]
    caller: tuple[int, bool] = field(default_factory=_caller)
    _buffer: Tensor | None = None
    _length: int = 0

    def append(self, ids: Tensor) -> None:
        """The buffer doubles, so that a long generation does not copy its past for each token."""
        start, end = self._length, self._length + len(ids)
        if self._buffer is not None and self._buffer.shape[1] != ids.shape[1]:
            raise ValueError(f"{self.name}: its experts per token changed during a recording")
        with torch.inference_mode(False):
            if self._buffer is None or len(self._buffer) < end:
                grown = ids.new_empty((max(end, 2 * start), ids.shape[1]), dtype=torch.int32)
                if self._buffer is not None:
                    grown[:start] = self._buffer[:start]
                self._buffer = grown
            self._buffer[start:end] = ids
            self.routes[self.name] = self._buffer[:end]
        self._length = end

    def close(self) -> None:
        if self.name in self.routes:
            with torch.inference_mode(False):
                self.routes[self.name] = self.routes[self.name].clone()


@dataclass(eq=False)
class Replay:
    """One block's part in one `replay_routing`."""

    name: str
    ids: Tensor
    used: int = 0
    caller: tuple[int, bool] = field(default_factory=_caller)
    # The autograd nodes that were made while it was open.
    first_node: int = field(default_factory=private.next_node_number)
    end_node: float = math.inf

    def take(self, x: Tensor, num_experts: int, top_k: int | None) -> Tensor:
        ids, where = self.ids, f"routes[{self.name!r}]"
        if top_k not in (None, ids.shape[1]):
            raise ValueError(f"{where}: expected {top_k} ids for each token, got {ids.shape[1]}")
        if self.used + len(x) > len(ids):
            raise ValueError(f"{where}: expected {self.used + len(x)} tokens, got {len(ids)}")
        if not self.used and len(wrong := ids[(ids < -1) | (ids >= num_experts)]):
            raise ValueError(f"{where}: expected ids from -1 to {num_experts - 1}, got {wrong[0]}")
        self.used += len(x)
        # The backward pass reads the copy, whatever has become of `routes` by then.
        return ids[self.used - len(x) : self.used].to(x.device, torch.int64, copy=True)

    def close(self) -> None:
        self.end_node = private.next_node_number()


Part = TypeVar("Part", Recording, Replay)


class _Tape(Generic[Part]):
    """The open recordings or replays of one module, innermost last."""

    attribute: str

    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module)
        self._open: tuple[Part, ...] = ()

    @classmethod
    @contextmanager
    def opened(cls, module: Any, part: Part) -> Iterator[None]:
        with _lock:
            tape = vars(module)[cls.attribute] = vars(module).get(cls.attribute) or cls(module)
            tape._open += (part,)
        try:
            yield
        finally:
            part.close()
            with _lock:
                tape._open = tuple(other for other in tape._open if other is not part)
            tape._leave_if_idle()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the module has no tape.
        return _no_tape, ()

    def _callers_parts(self) -> list[Part]:
        caller = _caller()
        parts = [part for part in self._open if part.caller == caller]
        if parts and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph can neither record nor replay routing")
        return parts

    def _is_idle(self) -> bool:
        return not self._open

    def _leave_if_idle(self) -> None:
        with _lock:
            module = self._module()
            if self._is_idle() and getattr(module, self.attribute, None) is self:
                del vars(module)[self.attribute]


def _no_tape() -> None:
    return None


class Recordings(_Tape[Recording]):
    attribute = "moefuse_recordings"

    def is_for_caller(self) -> bool:
        return bool(self._callers_parts())

    @torch.compiler.disable
    def append(self, ids: Tensor) -> None:
        for recording in self._callers_parts():
            recording.append(ids)


@dataclass(eq=False)
class _Call:
    """A replayed call inside a checkpoint, which the backward pass will make again."""

    replay: Replay
    ids: Tensor
    sample: Tensor
    next_node: int
    is_reentrant: bool

    def distance(self, sample: Tensor) -> float:
        if sample.shape != self.sample.shape:
            return math.inf
        return float((sample - self.sample).norm() / self.sample.norm().clamp_min(1e-30))

    def remoteness(self, node: int) -> tuple[bool, int]:
        """A reentrant checkpoint is a node made before the call. The other kind's come after."""
        return (node < self.next_node) != self.is_reentrant, abs(node - self.next_node)


class Replays(_Tape[Replay]):
    """It outlasts its replays for as long as a backward pass may need their calls."""

    attribute = "moefuse_replays"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        # The autograd graph owns a call from the time that one of its nodes is known.
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        self._unowned: set[_Call] = set()
        # A checkpoint inside a reentrant one gets its nodes during the backward pass.
        self._being_recomputed: set[_Call] = set()

    @torch.compiler.disable
    def take(self, x: Tensor, num_experts: int, top_k: int | None) -> Any:
        """The ids for the rows of `x`, or None if the router is to choose."""
        if replays := self._callers_parts():
            ids = replays[-1].take(x, num_experts, top_k)
            self._remember(replays[-1], x, ids)
            return ids
        self._leave_if_idle()
        node = private.running_node()
        return None if node is None else self._recall(node, x)

    def _is_idle(self) -> bool:
        return not self._open and not self._calls

    def _remember(self, replay: Replay, x: Tensor, ids: Tensor) -> None:
        is_reentrant = private.is_in_function_forward()
        if not is_reentrant and not _saved_tensors_are_hooked():
            return
        call = _Call(replay, ids.clone(), _sample(x), private.next_node_number(), is_reentrant)
        with _lock:
            self._calls.add(call)
            self._unowned.add(call)
        # A view that only the router reads may not be part of the graph, but its base is.
        node = private.base_of(x).grad_fn
        if node is not None and not is_reentrant:
            self._give(call, node)

    def _recall(self, node: Any, x: Tensor) -> Tensor | None:
        """The call that is being recomputed has this input, and was made along with `node`."""
        number, sample = private.number_of(node), _sample(x)
        with _lock:
            calls = {c for c in self._calls if c.replay.first_node <= number < c.replay.end_node}
            calls |= self._being_recomputed
        distances = {call: call.distance(sample) for call in calls}
        call = min(calls, key=lambda c: (distances[c], c.remoteness(number)), default=None)
        if call is None or distances[call] > _SAME_INPUT:
            return None
        self._give(call, node)
        if call.is_reentrant:
            self._being_recomputed.add(call)
            node.register_hook(lambda *_: self._being_recomputed.discard(call))
        return call.ids.clone()

    def _give(self, call: _Call, node: Any) -> None:
        node.metadata.setdefault(self.attribute, set()).add(call)
        self._unowned.discard(call)


def _sample(x: Tensor) -> Tensor:
    return x.detach()[:, :_SAMPLED_COLUMNS].float().nan_to_num(0, 0, 0)


def _saved_tensors_are_hooked() -> bool:
    """They are inside a checkpoint that is not reentrant."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooked"):
            return False
    except RuntimeError:
        return True
