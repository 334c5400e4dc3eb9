"""Random sequences of what users do, to a model that moefuse runs and to a plain twin."""

import copy
import io
import random
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import safetensors.torch
import torch
from torch.nn.utils import parametrize, prune

import moefuse
from small_models import blocks_of, build
from test_patched_modules import Squashed
from twins import (
    FRONTS,
    assert_fused_with_same_logits,
    assert_same_gradients,
    gradients_of,
    logits_of,
    with_lora,
)

pytestmark = pytest.mark.filterwarnings("error:moefuse")

FAMILIES = ["qwen2_moe", "mixtral", "deepseek_v3", "gpt_oss", "ernie4_5_moe", "granitemoe"]
STEPS = 12


class Subject:
    """A model, and operations on it. Two with one seed make the same choices."""

    def __init__(self, name, front, seed):
        self.model, self.front, self.random = build(name), front, random.Random(seed)
        self.undo = []
        if front:
            FRONTS[front](self.model)

    def matrix(self):
        """A plain matrix of some block: the module that holds it, its name there, and its path."""
        blocks = tuple(f"{name}." for name in blocks_of(self.model))
        path = self.random.choice(
            sorted(
                path
                for path, tensor in self.model.named_parameters()
                if path.startswith(blocks) and path.endswith(("_proj", "weight"))
                if "lora" not in path and tensor.dim() > 1
            )
        )
        owner, _, name = path.rpartition(".")
        return self.model.get_submodule(owner), name, path

    def update_in_place(self):
        module, name, _ = self.matrix()
        getattr(module, name).data.mul_(-0.8)

    def replace_data(self):
        module, name, _ = self.matrix()
        getattr(module, name).data = getattr(module, name).data.flip(-1)

    def replace_parameter(self):
        module, name, _ = self.matrix()
        setattr(module, name, torch.nn.Parameter(getattr(module, name).detach().roll(1, -1)))

    def move_storage(self):
        module, name, _ = self.matrix()
        getattr(module, name).share_memory_()

    def convert_and_back(self):
        self.undo_all()
        self.model.bfloat16().float()

    def save_and_load(self):
        self.undo_all()
        layers = self.model.model.layers
        saved = safetensors.torch.load(safetensors.torch.save(layers.state_dict()))
        layers.load_state_dict(saved, assign=self.random.random() < 0.5)

    def deep_copy(self):
        self.undo_all()
        old, self.model = self.model, copy.deepcopy(self.model)
        for tensor in old.parameters():
            tensor.data.zero_()

    def pickle(self):
        self.undo_all()
        file = io.BytesIO()
        torch.save(self.model, file)
        self.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def parametrise(self):
        module, name, _ = self.matrix()
        keep = self.random.random() < 0.5
        parametrize.register_parametrization(module, name, Squashed())
        self.undo.append(lambda: parametrize.remove_parametrizations(module, name, keep))

    def prune(self):
        module, name, path = self.matrix()
        if "base_layer" in path and not isinstance(module, torch.nn.Linear):
            # PEFT cannot adapt a pruned parameter, in the plain twin either.
            return
        prune.ln_structured(module, name, 0.25, n=1, dim=-1)
        self.undo.append(lambda: prune.remove(module, name))

    def hook_input(self):
        hook = self.matrix()[0].register_forward_pre_hook(lambda _, x: (x[0] * 0.7, *x[1:]))
        self.undo.append(hook.remove)

    def hook_output(self):
        def change(module, arguments, result):
            if not isinstance(result, tuple):
                return result * 1.5
            return tuple(part if part.is_floating_point() else part // 2 for part in result)

        self.undo.append(self.matrix()[0].register_forward_hook(change).remove)

    def adapt(self):
        self.undo_all()
        module, _, path = self.matrix()
        is_linear = isinstance(module, torch.nn.Linear)
        targets = {"target_modules": [path.rpartition(".")[0]]} if is_linear else {}
        adapted = with_lora(self.model, **targets or {"target_parameters": [path]})
        self.undo.append(lambda: adapted.merge_and_unload().requires_grad_())

    def offload_for_a_call(self):
        self.undo_all()
        expected = logits_of(self.model)
        accelerate.cpu_offload(self.model, torch.device("cpu"))
        torch.testing.assert_close(logits_of(self.model), expected, atol=1e-3, rtol=1e-3)
        accelerate.hooks.remove_hook_from_module(self.model, recurse=True)

    def change_top_k(self):
        block = self.random.choice(list(blocks_of(self.model).values()))
        top_k = self.random.choice([2, 3])
        for module in block.modules():
            if "top_k" in vars(module):
                module.top_k = top_k

    def train_a_step(self):
        gradients_of(self.model)
        torch.optim.SGD(self.model.parameters(), lr=1e-3).step()

    def call_in_a_thread(self):
        with ThreadPoolExecutor(1) as thread:
            assert torch.equal(thread.submit(logits_of, self.model).result(), logits_of(self.model))

    def call_under_autocast(self):
        with torch.autocast("cpu", torch.bfloat16):
            assert logits_of(self.model).isfinite().all()

    def patch_again(self):
        if self.front:
            moefuse.unpatch(self.model)
            FRONTS["patch"](self.model)

    def record_and_replay(self):
        if self.front:
            with moefuse.record_routing(self.model) as routes:
                logits_of(self.model)
            with moefuse.replay_routing(self.model, routes):
                logits_of(self.model)

    def undo_all(self):
        while self.undo:
            self.undo.pop()()


OPERATIONS = [name for name in vars(Subject) if not name.startswith("_") and name != "matrix"]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(6, 60))]
)
def test_the_twins_agree_after_each_operation(seed):
    choices = random.Random(seed)
    name, front = FAMILIES[seed % len(FAMILIES)], choices.choice([*FRONTS, "patch"])
    ours, twin = Subject(name, front, seed), Subject(name, None, seed)
    for operation in choices.choices(OPERATIONS, k=STEPS):
        print(name, front, operation)
        for subject in (ours, twin):
            getattr(subject, operation)()
        assert_fused_with_same_logits(ours.model, twin.model, len(blocks_of(twin.model)))
        assert_same_gradients(gradients_of(ours.model), gradients_of(twin.model))
