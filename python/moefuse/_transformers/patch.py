"""Puts the operator in place of a Transformers model's MoE blocks, and takes it out again."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from huggingface_hub.utils import tqdm

from moefuse._torch import describe
from moefuse._transformers import triton_mxfp4
from moefuse._transformers.bare import bare, core_of
from moefuse._transformers.block import BlockPlan, FusedBlock
from moefuse._transformers.classes import Fused, give_back, has_foreign_forward, take_over
from moefuse._transformers.experts import ExpertsPlan, FusedExperts, bank_of
from moefuse._transformers.layout import Layout, inside
from moefuse._transformers.probe import probe_block, probe_experts, probe_triton_block
from moefuse._transformers.reader import Reader
from moefuse._transformers.router import FusedRouter, RouterPlan

_HEADINGS = {"block": "replaced whole", "experts": "experts replaced", None: "left alone"}
# A small model is done before this, and shows no progress.
_QUIET_SECONDS = 1.0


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
    names = list(blocks_of(model))
    modules = dict(model.named_modules())
    # The Hub's bar, so that what turns off Transformers' own turns off this one.
    with tqdm(names, "Patching MoE blocks", unit="block", delay=_QUIET_SECONDS) as progress:
        report = Report(tuple(_patch_block(modules, name) for name in progress))
    if not names or any(block.replaced is None for block in report.blocks):
        warnings.warn(str(report), stacklevel=2)
    return report


def unpatch(model: torch.nn.Module) -> None:
    """Gives the model's MoE blocks back to Transformers, in place."""
    for name, block in blocks_of(model).items():
        if _has_left_triton(block):
            raise ValueError(
                f"{name or 'the model'}: its MXFP4 experts cannot go back to Triton's layout."
                " Save the model and load it again"
            )
    _give_back_all(model)


def blocks_of(model: torch.nn.Module) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    # PEFT keeps an adapter that is called "experts" under that name.
    return {
        name: module
        for name, module in model.named_modules()
        if module._modules.get("experts") is not None
        and not isinstance(module, torch.nn.ModuleDict)
    }


def _give_back_all(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Fused):
            give_back(module)


def _has_left_triton(block: Any) -> bool:
    return isinstance(block, FusedBlock) and block.moefuse.has_left_triton


def _patch_block(modules: dict[str, Any], name: str) -> Outcome:
    """A block that is patched already is probed again, since its options may have changed."""
    block = modules[name]
    if _has_left_triton(block):
        return Outcome(name, "block")
    _give_back_all(block)
    experts = core_of(block.experts, ["down_proj"])
    dtype = _activation_dtype(modules, name)
    try:
        try:
            layout = _layout(modules, name, experts)
        except (ValueError, OSError) as why_not_whole:
            _patch_experts(experts, dtype)
            return Outcome(name, "experts", str(why_not_whole))
        if triton_mxfp4.holds(block):
            _patch_triton_block(block, triton_mxfp4.layout_for(layout), dtype)
        else:
            _patch_whole(block, layout, dtype)
    except ValueError as error:
        return Outcome(name, None, str(error))
    return Outcome(name, "block")


def _patch_experts(experts: Any, dtype: torch.dtype) -> None:
    _require_own_forward(experts)
    with _probing(experts, ["down_proj"]) as plain:
        bank = bank_of(plain)
        plan = ExpertsPlan.of(plain, bank)
        probe_experts(plain, bank, dtype)
    take_over(experts, FusedExperts, plan)


def _patch_whole(block: Any, layout: Layout, dtype: torch.dtype) -> None:
    _require_own_forward(block, *_router_and_experts(block, layout))
    _take_over_block(block, layout, *_plans(block, layout, dtype))


def _patch_triton_block(block: Any, layout: Layout, dtype: torch.dtype) -> None:
    if not triton_mxfp4.has_its_forward(block):
        raise ValueError("something else has replaced its forward method")
    with triton_mxfp4.as_buffers(block.experts):
        plan, experts_plan = _plans(block, layout, dtype)
    triton_mxfp4.drop_forwards(block)
    plan = replace(plan, has_left_triton=True)
    _take_over_block(block, layout, plan, replace(experts_plan, can_hand_back=False))


def _router_and_experts(block: Any, layout: Layout) -> list[Any]:
    """Inside their wrappers, if they have any."""
    children = layout.router_module, "experts"
    if layout.router_module not in block._modules:
        raise ValueError(f"the tensor {layout.router} is missing")
    return [core_of(block._modules[name], inside(name, layout.operands())) for name in children]


def _take_over_block(block: Any, layout: Layout, plan: BlockPlan, of_experts: ExpertsPlan) -> None:
    router, experts = _router_and_experts(block, layout)
    take_over(router, FusedRouter, plan.router)
    take_over(experts, FusedExperts, of_experts)
    take_over(block, FusedBlock, plan)


def _plans(block: Any, layout: Layout, dtype: torch.dtype) -> tuple[BlockPlan, ExpertsPlan]:
    with _probing(block, layout.operands()) as plain:
        layout = layout.sized_for(plain)
        reader = Reader.of(plain, layout.operands(plain), layout.left_to_pytorch)
        options = layout.experts.options(plain)
        shared = layout.shared.options(plain) if layout.shared else None
        spec = describe(layout.routing, options, shared)
        if triton_mxfp4.holds(block):
            result, manners = probe_triton_block(plain, block, layout, spec, dtype)
        else:
            result, manners = probe_block(plain, layout, spec, dtype)

    children = dict(reader.children)
    router = replace(children[layout.router_module], front=FusedRouter, may_be_watched=True)
    experts = replace(children["experts"], front=FusedExperts)
    children |= {layout.router_module: router, "experts": experts}
    routing = replace(layout.routing, scale=layout.routing.scale / manners.late_scale)
    plan = BlockPlan(
        replace(reader, children=tuple(children.items())),
        spec,
        layout.router_module,
        RouterPlan(router, routing, describe(routing, options), result, layout.router_argument),
        manners,
        layout.latent,
        has_shared=layout.shared is not None,
        has_identity_experts=options.identity_experts > 0,
        has_jitter=bool(getattr(plain, "jitter_noise", 0)),
        takes_input_ids="input_ids" in inspect.signature(plain.forward).parameters,
    )
    return plan, ExpertsPlan(experts, describe(None, options), plan.has_identity_experts)


def _lineage(modules: dict[str, Any], name: str) -> list[Any]:
    """The block, its parent, and so on up to the model."""
    path = name.split(".")
    return [modules[".".join(path[:depth])] for depth in range(len(path), -1, -1)]


def _layout(modules: dict[str, Any], name: str, experts: Any) -> Layout:
    numbers = [int(part) for part in name.split(".") if part.isdecimal()]
    for module in (experts, *_lineage(modules, name)):
        if hasattr(getattr(module, "config", None), "to_json_string"):
            return Layout.of(module.config, numbers[-1] if numbers else None)
    raise ValueError("the model has no config")


def _activation_dtype(modules: dict[str, Any], name: str) -> torch.dtype:
    """The narrowest, since routers, biases and scales may be kept in float32."""
    tensors = [tensor for module in _lineage(modules, name)[:2] for tensor in module.parameters()]
    dtypes = {tensor.dtype for tensor in tensors}
    # As `_probing` casts the weights.
    if torch.is_autocast_enabled("cuda") and any(tensor.is_cuda for tensor in tensors):
        dtypes = {torch.bfloat16 if dtype == torch.float32 else dtype for dtype in dtypes}
    return next((d for d in (torch.bfloat16, torch.float16) if d in dtypes), torch.float32)


def _require_own_forward(*modules: Any) -> None:
    if any(map(has_foreign_forward, modules)):
        raise ValueError("something else has replaced its forward method")


@contextmanager
def _probing(module: Any, names: Collection[str]) -> Iterator[Any]:
    """Gives its bare copy. The original is unknown code, so any failure is a ValueError."""
    is_cast = torch.is_autocast_enabled("cuda")
    try:
        with torch.no_grad(), ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            plain = bare(module, names)
            yield _as_under_autocast(plain) if is_cast else plain
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(f"it could not be probed: {type(error).__name__}: {error}") from error


def _as_under_autocast(plain: Any) -> Any:
    """The GPU refuses FP32 experts, which the operator casts under autocast."""
    for module in plain.modules():
        for name, tensor in list(module.named_buffers(recurse=False)):
            is_kept = name.endswith(("_scale_inv", "correction_bias", "expert_bias"))
            if tensor.is_cuda and tensor.dtype == torch.float32 and not is_kept:
                setattr(module, name, tensor.bfloat16())
    return plain
