"""A model that moefuse runs, beside a twin that Transformers runs."""

import copy
from contextlib import contextmanager

import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moefuse
from float64 import worst_error
from small_models import build, probe_inputs

TOKENS = probe_inputs()[1][:1, :8]
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def use_patch(model):
    report = moefuse.patch(model)
    assert report.blocks
    assert all(block.replaced for block in report.blocks), str(report)


def use_experts_implementation(model):
    model.set_experts_implementation("moefuse")


FRONTS = {"patch": use_patch, "experts_implementation": use_experts_implementation}


def patched(name, dtype=torch.float32, **options):
    """A patched model, and a copy that is not."""
    model = build(name, dtype, **options)
    original = copy.deepcopy(model)
    use_patch(model)
    return model, original


def with_lora(model, **targets):
    """The same adapter for any model of that shape, and one that changes its output."""
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 4, "init_lora_weights": False, "target_modules": []}
    return peft.get_peft_model(model, peft.LoraConfig(**options | targets)).eval()


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model(tokens, use_cache=False).logits


def assert_same_logits(model, original, bound=1e-3):
    assert worst_error(logits_of(model), logits_of(original).double()) < bound


def gradients_of(model, tokens=TOKENS, **options):
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False, **options).loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(ours, theirs, bound=1e-3):
    """Each tensor's relative L2 error. Those that are 0 but for rounding get a floor."""
    assert ours.keys() == theirs.keys()
    floor = 1e-5 * max(gradient.norm() for gradient in theirs.values())
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= bound * max(expected.norm(), floor), name


@contextmanager
def operator_calls():
    """A list of the operator's calls, which shows that Transformers' code did not run instead."""
    calls = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            if function.name() in ("moefuse::moe", "moefuse::route"):
                calls.append(function.name().partition("::")[2])
            return function(*arguments, **(named or {}))

    with Watch():
        yield calls


def assert_fused_with_same_logits(model, original, blocks=2):
    with operator_calls() as calls:
        assert_same_logits(model, original)
    assert calls.count("moe") >= blocks
