"""An engine's own parameters as `moefuse.Experts`. vLLM and SGLang name them alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from moefuse._engines import ACTIVATIONS, Declined, activations
from moefuse._layer import Experts
from moefuse._native import native
from moefuse._spec import Activation

Format = Literal["bf16", "fp16", "fp32", "fp8", "mxfp4", "nvfp4", "int4", "int8"]
Tensors = Mapping[str, torch.Tensor | None]

UNQUANTISED: dict[torch.dtype, Format] = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}
_BLOCK_SCALES = ("gate_up_scale", "up_scale", "down_scale")
_BLOCK_ROWS = (1, 32, 64, 128)
_BLOCK_COLUMNS = (32, 64, 128)
# Two nibbles that each stand for 0.
_INT4_ZEROS = 0x88
_NVFP4_BLOCK = (1, 16)


@dataclass(frozen=True)
class Recipe:
    """How to read a module's `w13_{weight}` [E, 2I, H], `w2_{weight}` [E, H, I], scales and biases.

    `block` is the rows and columns that share a scale, or None for whole rows or whole matrices.
    `repacked_from` names a checkpoint's layout that `repack` has to convert.
    The other fields are those of `Experts`.
    """

    format: Format
    weight: str = "weight"
    scale: str | None = None
    bias: str | None = "bias"
    block: tuple[int, int] | None = None
    activation: Activation = Activation()
    interleaved: bool = False
    weight_on_input: bool = False
    precise: bool = False
    zero_point: str | None = None
    global_scale: str | None = None
    repacked_from: str | None = None

    def __post_init__(self) -> None:
        if self.block is None or (self.format, self.block) == ("nvfp4", _NVFP4_BLOCK):
            return
        # The library infers blocks from the scales' shape, and could mistake another for these.
        rows, columns = self.block
        if self.format == "nvfp4" or rows not in _BLOCK_ROWS or columns not in _BLOCK_COLUMNS:
            raise Declined(f"scale blocks of {rows} x {columns}")

    @property
    def is_packed(self) -> bool:
        return self.format in ("mxfp4", "nvfp4", "int4")

    @property
    def has_named_format(self) -> bool:
        """Its dtype does not tell `Experts` the format."""
        return self.is_packed or self.format == "int8"

    def describe(self, module: Any) -> str:
        text = self._describe_format(module)
        if activations() is None:
            return text
        down = getattr(module, self.names()["down"])
        if self.format == "mxfp4" and down.is_cuda and native.runs_as_hopper(down.device.index):
            return f"{text} with FP8 activations"
        return f"{text} ({ACTIVATIONS} is for mxfp4 on Hopper)"

    def _describe_format(self, module: Any) -> str:
        """The library finds the activations' scales itself, or keeps them at 16 bits."""
        if self.format == "nvfp4" or (self.format, self.weight) == ("int8", "weight"):
            return f"{self.format} with 16-bit activations"
        is_static = getattr(module, "w13_input_scale", None) is not None
        return f"{self.format}{' without its static input scales' * is_static}"

    def names(self) -> dict[str, str]:
        """The module's attribute for each tensor argument of `Experts`."""
        suffixes = {"": self.weight, "_scale": self.scale, "_bias": self.bias}
        suffixes |= {"_zero_point": self.zero_point, "_global_scale": self.global_scale}
        return {
            f"{projection}{kind}": f"{prefix}_{suffix}"
            for projection, prefix in (("gate_up", "w13"), ("down", "w2"))
            for kind, suffix in suffixes.items()
            if suffix is not None
        }

    def tensors(self, module: Any) -> Tensors:
        return {argument: getattr(module, name, None) for argument, name in self.names().items()}

    def experts(self, tensors: Tensors, **options: Any) -> Experts:
        """Borrows `tensors`. `options` are further keywords of `Experts`, such as `expert_map`."""
        arguments: dict[str, Any] = {
            name: _with_three_axes(tensor) if name in _BLOCK_SCALES else tensor
            for name, tensor in tensors.items()
            if tensor is not None
        }
        if self.has_named_format:
            arguments["format"] = self.format
        return Experts(
            activation=self.activation,
            precise=self.precise,
            activations=activations() if self.format == "mxfp4" else None,
            interleaved=self.interleaved,
            weight_on_input=self.weight_on_input,
            **arguments,
            **options,
        )

    def require_whole_groups(self, width: int) -> None:
        """The engines' loaders cut neither a group nor a word, and round down in silence."""
        per_word = 8 if self.is_packed else 4 if self.repacked_from else 1
        multiple = self.block[1] if self.block else per_word
        if self.has_named_format and width % multiple != 0:
            raise Declined(
                f"{self.format} experts whose width on a rank is no multiple of {multiple}"
            )

    def padded_width(self, width: int) -> int:
        """The least expert width from `width` up that the library takes."""
        return width + -width % (32 if self.has_named_format else 16)

    def padding(self, module: Any) -> dict[str, torch.Tensor]:
        """By attribute, the tensors to put in the module's place so that its width is one that the
        library takes. They compute the same. Nearly always there are none."""
        tensors = {name: value for name, value in self.tensors(module).items() if value is not None}
        parts = 1 if self.activation.name == "relu2" else 2
        width = tensors["gate_up"].shape[1] // parts
        extra = self.padded_width(width) - width
        if extra == 0:
            return {}

        padded = {"down": self._with_more_columns(tensors["down"], extra)}
        if self.format == "nvfp4":
            groups = extra // _NVFP4_BLOCK[1]
            padded["down_scale"] = _extended(tensors["down_scale"].detach(), 2, groups)
        runs = 1 if self.interleaved else parts
        for name in ("gate_up", "gate_up_scale", "gate_up_bias", "gate_up_zero_point"):
            # Scales of taller blocks already cover the new rows.
            if name in tensors and tensors[name].shape[1:2] == (parts * width,):
                rows = tensors[name].detach().unflatten(1, (runs, -1))
                padded[name] = _extended(rows, 2, extra * parts // runs).flatten(1, 2)
        return {self.names()[name]: tensor for name, tensor in padded.items()}

    def _with_more_columns(self, down: torch.Tensor, extra: int) -> torch.Tensor:
        if not self.is_packed:
            # The new columns meet activations of 0, so an integer there may stand for anything.
            return _extended(down.detach(), 2, extra)
        zeros = _INT4_ZEROS if self.format == "int4" else 0
        return _extended(down.view(torch.uint8), 2, extra // 2, zeros).view(down.dtype)


def modelopt_nvfp4(group: int) -> Recipe:
    return Recipe("nvfp4", scale="weight_scale", block=(1, group), global_scale="weight_scale_2")


def compressed_nvfp4() -> Recipe:
    """Its global scales divide."""
    return Recipe(
        "nvfp4",
        "weight_packed",
        "weight_scale",
        block=_NVFP4_BLOCK,
        global_scale="weight_global_scale",
        repacked_from="compressed-nvfp4",
    )


def _extended(tensor: torch.Tensor, axis: int, extra: int, fill: int = 0) -> torch.Tensor:
    shape = list(tensor.shape)
    shape[axis] += extra
    result = tensor.new_full(shape, fill)
    result.narrow(axis, 0, tensor.shape[axis]).copy_(tensor)
    return result


def _with_three_axes(scale: torch.Tensor) -> torch.Tensor:
    """Scales of whole matrices come as [E, 2] and [E], and those of rows may be [E, rows]."""
    return scale.detach()[(..., *[None] * (3 - scale.dim()))]
