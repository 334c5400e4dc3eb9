"""Borrows the weights of a PyTorch module."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import torch

from moefuse._layer import Experts
from moefuse._spec import Activation


@dataclass(frozen=True)
class Bank:
    """A module's routed experts, or its shared one. An empty name is a part that it lacks."""

    activation: Activation
    # Without `up`, this holds all of the first projection.
    gate: str
    down: str
    up: str = ""
    gate_bias: str = ""
    down_bias: str = ""
    transposed: bool = False
    interleaved: bool = False
    weight_on_input: bool = False
    identity_experts: int = 0


class Weights:
    """A module's parameters and buffers by name, with a record of which were taken."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._tensors = dict(chain(module.named_parameters(), module.named_buffers()))
        self._unused = set(self._tensors)
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def take(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            raise ValueError(f"the tensor {name} is missing")
        tensor = self._tensors[name]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            kind = "one that is offloaded" if tensor.is_meta else f"a {type(tensor).__name__}"
            raise ValueError(f"{name}: expected a plain tensor in memory, got {kind}")
        self._unused.discard(name)
        return tensor

    def take_any(self, name: str) -> torch.Tensor | None:
        return self.take(name) if name else None

    def leave(self, *children: str) -> None:
        """Their tensors are for PyTorch to use."""
        self._unused = {name for name in self._unused if name.partition(".")[0] not in children}

    def require_all_taken(self) -> None:
        if self._unused:
            raise ValueError(f"it has a tensor that the layer has no use for: {min(self._unused)}")

    def widened(self, tensor: torch.Tensor) -> torch.Tensor:
        """A small tensor in float32. If that takes a copy, `update_copies` keeps it current."""
        source = tensor.detach()
        if source.dtype == torch.float32:
            return source
        with torch.inference_mode(False):
            self._copies.append((source.float(), source))
        return self._copies[-1][0]

    def update_copies(self) -> None:
        for copy, source in self._copies:
            copy.copy_(source)

    def experts(self, bank: Bank) -> Experts:
        def matrices(take: Callable[[str], torch.Tensor]) -> list[torch.Tensor]:
            gate_up = _joined(take(bank.gate), take(bank.up)) if bank.up else take(bank.gate)
            return [_as_stack(gate_up), _as_stack(take(bank.down))]

        gate_up, down = matrices(self.take)
        if bank.identity_experts:
            # Transformers gives those gate and up matrices, which nothing reads.
            gate_up = gate_up[: len(down)]
        scales: list[torch.Tensor] | list[None] = [None, None]
        if down.element_size() == 1:
            stored = matrices(lambda name: self.take(f"{name}_scale_inv"))
            # The GPU kernels read the scales of FP8 weights as float32.
            widen = down.is_cuda and down.dtype == torch.float8_e4m3fn
            scales = [self.widened(scale) if widen else scale for scale in stored]
        elif bank.transposed:
            gate_up, down = gate_up.mT, down.mT
        return Experts(
            gate_up,
            down,
            bank.activation,
            gate_up_scale=scales[0],
            down_scale=scales[1],
            gate_up_bias=self.take_any(bank.gate_bias),
            down_bias=self.take_any(bank.down_bias),
            format="mxfp4" if down.dtype == torch.int8 else None,
            interleaved=bank.interleaved,
            weight_on_input=bank.weight_on_input,
            identity_experts=bank.identity_experts,
        )


def _as_stack(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()[(None,) * (3 - tensor.dim())]


def _joined(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """The rows of both, which move into one buffer so that neither is held twice."""
    if (gate.shape, gate.dtype, gate.device) != (up.shape, up.dtype, up.device):
        got = " and ".join(f"{t.dtype} {list(t.shape)} on {t.device}" for t in (gate, up))
        raise ValueError(f"expected gate and up projections of one kind, got {got}")
    if not (
        gate.is_contiguous()
        and up.is_contiguous()
        and gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
        and up.storage_offset() == gate.storage_offset() + gate.numel()
    ):
        with torch.inference_mode(gate.is_inference()):
            both = gate.new_empty((2, *gate.shape))
            for half, tensor in zip(both, (gate, up), strict=True):
                tensor.data = half.copy_(tensor.detach())
    columns = gate.shape[-1] if gate.dim() else 1
    return gate.detach().as_strided((2 * gate.numel() // columns, columns), (columns, 1))
