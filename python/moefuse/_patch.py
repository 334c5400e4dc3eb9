"""Puts the library in place of a Transformers model's MoE blocks."""

import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch

from moefuse import _triton_mxfp4
from moefuse._modules import Fused, take_over
from moefuse._plans import BlockPlan, ExpertsPlan
from moefuse._probe import probe_block, probe_experts, probe_triton_block

_HEADINGS = {"block": "replaced whole", "experts": "experts replaced", None: "left alone"}


@dataclass(frozen=True)
class Outcome:
    """What became of the block called `name`. `reason` says why it was not replaced whole."""

    name: str
    replaced: Literal["block", "experts"] | None
    reason: str = ""


@dataclass(frozen=True)
class Report:
    blocks: tuple[Outcome, ...]

    def __str__(self) -> str:
        groups = defaultdict(list)
        for block in self.blocks:
            groups[block.replaced, block.reason].append(block.name or "the model")
        count = sum(block.replaced is not None for block in self.blocks)
        lines = [f"moefuse runs {count} of {len(self.blocks)} MoE blocks"]
        for (replaced, reason), names in groups.items():
            listed = ", ".join(names if len(names) < 4 else [*names[:2], "...", names[-1]])
            lines.append(f"  {len(names)} {_HEADINGS[replaced]}: {listed}")
            if reason:
                lines.append(f"    {reason}")
        return "\n".join(lines)


def patch(model: torch.nn.Module) -> Report:
    """Replaces each MoE block of a Transformers model, in place, and returns a printable report.

    In a family that is not in the library's table, only the routed experts are replaced. A block
    that cannot be run, or that gives other results on probe inputs, is left alone with a warning.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    modules = dict(model.named_modules())
    names = [name for name, module in modules.items() if "experts" in module._modules]
    report = Report(tuple(_patch_block(modules, name) for name in names))
    if not names or any(block.replaced is None for block in report.blocks):
        warnings.warn(str(report), stacklevel=2)
    return report


def _patch_block(modules: dict[str, Any], name: str) -> Outcome:
    block = modules[name]
    if isinstance(block, Fused):
        return Outcome(name, "block")
    try:
        plan = _block_plan(modules, name)
    except (ValueError, OSError) as error:
        return _patch_experts(modules, name, why_not_whole=str(error))
    dtype = _activation_dtype(modules, name)
    in_triton = _triton_mxfp4.holds(block)
    try:
        if in_triton:
            plan = _triton_mxfp4.plan_for(plan)
            with _triton_mxfp4.as_buffers(block.experts):
                shape = _probed(probe_triton_block, block, plan, dtype)
        else:
            shape = _probed(probe_block, block, plan, dtype)
    except ValueError as error:
        return Outcome(name, None, str(error))
    block.returns_rows, block.returns_pair = shape
    take_over(block, plan, can_fall_back=not in_triton)
    return Outcome(name, "block")


def _patch_experts(modules: dict[str, Any], name: str, why_not_whole: str) -> Outcome:
    experts = modules[name].experts
    if not isinstance(experts, Fused):
        try:
            plan = ExpertsPlan.of(experts)
            _probed(probe_experts, experts, plan, _activation_dtype(modules, name))
        except ValueError as error:
            return Outcome(name, None, str(error))
        take_over(experts, plan)
    return Outcome(name, "experts", why_not_whole)


def _lineage(modules: dict[str, Any], name: str) -> list[Any]:
    """The block, its parent, and so on up to the model."""
    path = name.split(".")
    return [modules[".".join(path[:depth])] for depth in range(len(path), -1, -1)]


def _block_plan(modules: dict[str, Any], name: str) -> BlockPlan:
    numbers = [int(part) for part in name.split(".") if part.isdecimal()]
    for module in (modules[name].experts, *_lineage(modules, name)):
        if hasattr(getattr(module, "config", None), "to_json_string"):
            return BlockPlan.of(module.config, numbers[-1] if numbers else None)
    raise ValueError("the model has no config")


def _activation_dtype(modules: dict[str, Any], name: str) -> torch.dtype:
    """The narrowest, since routers, biases and scales may be kept in float32."""
    lineage = _lineage(modules, name)
    dtypes = {tensor.dtype for module in lineage[:2] for tensor in module.parameters()}
    return next((d for d in (torch.bfloat16, torch.float16) if d in dtypes), torch.float32)


def _probed(probe: Any, module: Any, plan: BlockPlan | ExpertsPlan, dtype: torch.dtype) -> Any:
    """Runs a probe without gradients or training noise. Any failure is a ValueError."""
    own = vars(module)
    is_replaced = "forward" in own and not _triton_mxfp4.is_its_forward(own["forward"])
    if is_replaced and "_old_forward" not in own:
        raise ValueError("something else has replaced its forward method")
    modes = {child: child.training for child in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            return probe(module, plan, dtype)
    except ValueError:
        raise
    except Exception as error:
        # The original is code that we do not know, and the model must stay usable.
        raise ValueError(f"it could not be probed: {type(error).__name__}: {error}") from error
    finally:
        for child, mode in modes.items():
            child.training = mode
