"""What users and libraries do to a module has the same effect on a model that moefuse runs."""

import copy
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import safetensors.torch
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, parametrize, prune

import moefuse
from float64 import worst_error
from small_models import HIDDEN, blocks_of, build, last_block, probe_inputs
from twins import (
    FRONTS,
    ON_EXPERTS,
    TOKENS,
    assert_fused_with_same_logits,
    assert_same_gradients,
    assert_same_logits,
    gradients_of,
    logits_of,
    operator_calls,
    patched,
    use_patch,
    with_lora,
)

# Handing a block back to Transformers gives the right values too, but is not what is tested.
pytestmark = pytest.mark.filterwarnings("error:moefuse")


class Squashed(torch.nn.Module):
    def forward(self, weight):
        return (4 * weight).tanh() / 4


class Adapted(torch.nn.Module):
    """An adapter that no library knows."""

    def __init__(self, base):
        super().__init__()
        torch.manual_seed(2)
        self.a = torch.nn.Linear(base.in_features, 2, bias=False)
        self.b = torch.nn.Linear(2, base.out_features, bias=False)
        self.base = base

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def in_each_block(change):
    def apply(model):
        for block in blocks_of(model).values():
            change(block)
        return model

    return apply


def parametrise(block):
    parametrize.register_parametrization(block.experts, "down_proj", Squashed())
    parametrize.register_parametrization(block.gate, "weight", Squashed())
    parametrizations.weight_norm(block.shared_expert.up_proj)
    block.shared_expert.up_proj.parametrizations.weight.original0.data *= 2


def prune_weights(block):
    prune.ln_structured(block.experts, "gate_up_proj", 0.5, n=2, dim=1)
    prune.l1_unstructured(block.gate, "weight", 0.5)
    prune.l1_unstructured(block.shared_expert.down_proj, "weight", 0.5)


def drop_experts(block):
    for module in (block.gate, block.experts):
        module.num_experts = 7
        for name, tensor in list(module.named_parameters()):
            setattr(module, name, torch.nn.Parameter(tensor.detach()[5:].clone()))


def add_hooks(block):
    block.experts.register_forward_hook(lambda module, arguments, y: 2 * y)
    block.shared_expert.up_proj.register_forward_pre_hook(lambda module, arguments: -arguments[0])
    block.gate.register_forward_pre_hook(lambda module, arguments: arguments[0].flip(-1))


def add_backward_hook(block):
    block.experts.register_full_backward_pre_hook(lambda module, outputs: (3 * outputs[0],))
    block.experts.down_proj.data *= 2


def wrap_by_hand(block):
    block.shared_expert.up_proj = Adapted(block.shared_expert.up_proj)


CHANGES = {
    "lora on down": lambda m: with_lora(m, target_parameters=["experts.down_proj"]),
    "lora on both": lambda m: with_lora(m, **ON_EXPERTS),
    "lora on the router": lambda m: with_lora(m, target_parameters=["mlp.gate.weight"]),
    "lora on the shared": lambda m: with_lora(m, target_modules=r".*shared_expert\.\w+_proj"),
    "a router to save": lambda m: with_lora(
        m, target_modules=["q_proj"], modules_to_save=["mlp.gate"]
    ),
    "lora on every linear": lambda m: with_lora(m, target_modules="all-linear"),
    "an unknown adapter": in_each_block(wrap_by_hand),
    "parametrisations": in_each_block(parametrise),
    "pruned weights": in_each_block(prune_weights),
    "fewer experts": in_each_block(drop_experts),
    "another top_k": in_each_block(lambda block: setattr(block.gate, "top_k", 1)),
    "hooks": in_each_block(add_hooks),
    "a backward hook": in_each_block(add_backward_hook),
}


@pytest.mark.parametrize("when", ["before patch", "after patch", "after experts_implementation"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, when):
    model, twin = build("qwen2_moe"), build("qwen2_moe")
    unchanged = logits_of(twin)
    if when != "before patch":
        FRONTS[when.split()[1]](model)
        logits_of(model)
    model, twin = CHANGES[change](model), CHANGES[change](twin)
    if when == "before patch":
        assert [block.replaced for block in moefuse.patch(model).blocks] == ["block"] * 2

    assert worst_error(logits_of(twin), unchanged.double()) > 1e-2
    assert_fused_with_same_logits(model, twin)
    assert_same_gradients(gradients_of(model), gradients_of(twin))
    if when != "after experts_implementation":
        moefuse.unpatch(model)
        assert torch.equal(logits_of(model), logits_of(twin))


@pytest.mark.parametrize("name", ["llama4_text", "hunyuan_v1_moe", "nemotron_h:latent", "gpt_oss"])
def test_adapters_in_blocks_of_other_builds(name):
    linears = r".*(shared_\w+\.down_proj|gate\.wg|latent_proj|q_proj)"
    targets = {"target_modules": linears, "target_parameters": ["experts.down_proj"]}
    model, twin = (with_lora(each, **targets) for each in patched(name))
    assert_fused_with_same_logits(model, twin, blocks=len(blocks_of(model)))
    assert_same_gradients(gradients_of(model), gradients_of(twin))


def test_an_adapter_can_be_disabled_and_merged():
    model, twin = patched("qwen2_moe")
    plain = logits_of(model)
    model, twin = (
        with_lora(each, target_modules=["shared_expert_gate"], **ON_EXPERTS)
        for each in (model, twin)
    )
    with model.disable_adapter():
        assert worst_error(logits_of(model), plain.double()) < 1e-4
    with operator_calls() as calls:
        assert_same_logits(model.merge_and_unload(), twin)
    assert calls == ["moe"] * 2


@pytest.mark.parametrize("unpatch_first", [False, True])
def test_a_parametrisation_from_before_patch_can_be_removed(unpatch_first):
    model, twin = build("mixtral"), build("mixtral")
    experts = last_block(model)[0].experts
    parametrize.register_parametrization(experts, "down_proj", Squashed())
    use_patch(model)
    if unpatch_first:
        moefuse.unpatch(model)
    parametrize.remove_parametrizations(experts, "down_proj", leave_parametrized=False)
    with operator_calls() as calls:
        assert_same_logits(model, twin)
    assert calls == ([] if unpatch_first else ["moe"] * 2)


@pytest.mark.parametrize(
    ("name", "child", "attribute", "value"),
    [
        ("qwen3_moe", "gate", "norm_topk_prob", False),
        ("qwen3_moe", "experts", "act_fn", torch.nn.Tanh()),
        ("gpt_oss", "experts", "limit", 1.0),
        ("deepseek_v3", "gate", "topk_group", 1),
    ],
)
def test_an_option_that_changes_after_patch_is_obeyed(name, child, attribute, value):
    model, twin = patched(name)
    for each in (model, twin):
        setattr(getattr(last_block(each)[0], child), attribute, value)
    with pytest.warns(UserWarning, match=f"back to Transformers: .*{attribute}"):
        assert_same_logits(model, twin)


@pytest.mark.parametrize(
    ("name", "child", "attribute", "value"),
    [
        ("step3p7", "", "routed_scaling_factor", 1.0),
        ("ernie4_5_moe", "", "shared_experts", None),
        ("qwen2_moe", "shared_expert", "act_fn", torch.nn.Tanh()),
        ("qwen2_moe", "shared_expert.down_proj", "bias", torch.nn.Parameter(torch.ones(HIDDEN))),
    ],
)
def test_a_change_around_the_routed_experts_leaves_them_fused(name, child, attribute, value):
    model, twin = patched(name)
    for each in (model, twin):
        setattr(last_block(each)[0].get_submodule(child), attribute, value)
    assert_fused_with_same_logits(model, twin, blocks=1)


def test_a_wrapped_forward_and_a_global_hook_run():
    model, twin = patched("qwen2_moe")

    def double_experts(module, arguments, y):
        return 2 * y if hasattr(module, "is_concatenated") else None

    with torch.nn.modules.module.register_module_forward_hook(double_experts):
        assert_fused_with_same_logits(model, twin)
    for each in (model, twin):
        experts = last_block(each)[0].experts
        experts.forward = lambda *arguments, inner=experts.forward: -inner(*arguments)
    assert_fused_with_same_logits(model, twin)


@pytest.mark.parametrize("front", FRONTS)
def test_other_tensors_in_the_parameters_place(front):
    model, twin = build("qwen2_moe"), build("qwen2_moe")
    FRONTS[front](model)
    before = logits_of(model)
    flipped = {name: p.flip(0) for name, p in model.named_parameters() if "mlp" in name}
    ours, theirs = (torch.func.functional_call(m, flipped, TOKENS).logits for m in (model, twin))
    assert worst_error(ours, theirs.double()) < 1e-3
    assert torch.equal(logits_of(model.share_memory()), before)


@pytest.mark.parametrize("when", ["before patch", "after patch", "after experts_implementation"])
@pytest.mark.parametrize("name", ["qwen2_moe", "ernie4_5_moe"])
def test_offloading(name, when):
    model, twin = build(name), build(name)
    if when != "before patch":
        FRONTS[when.split()[1]](model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    if when == "before patch":
        use_patch(model)
    assert_fused_with_same_logits(model, twin, blocks=len(blocks_of(model)))
    assert last_block(model)[0].experts.down_proj.is_meta
    if when != "after experts_implementation":
        moefuse.unpatch(model)
        assert torch.equal(logits_of(model), logits_of(twin))


def test_accelerates_hooks_cost_no_launch_unless_they_offload():
    model, twin = patched("qwen2_moe")
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert hasattr(last_block(model)[0].experts, "_hf_hook")
    with operator_calls() as calls:
        assert_same_logits(model, twin)
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        assert_same_logits(model, twin)
    assert calls == ["moe"] * 4


@pytest.fixture
def mesh(device):
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield torch.distributed.init_device_mesh(device, (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("unit", ["layers.1", "layers.1.mlp", "layers.1.mlp.experts"])
def test_fsdp2(mesh, unit, patch_first):
    dtype = torch.bfloat16 if mesh.device_type == "cuda" else torch.float32
    model, twin = (build("qwen2_moe", dtype).to(mesh.device_type) for _ in range(2))
    # In BF16 Transformers may choose other experts, so the twin is patched, but not sharded.
    for each in [model] * patch_first + [twin] * (dtype == torch.bfloat16):
        use_patch(each)
    fully_shard(model.model.get_submodule(unit), mesh=mesh)
    fully_shard(model, mesh=mesh)
    if not patch_first:
        use_patch(model)
    tokens = TOKENS.to(mesh.device_type)
    for _ in range(2):
        with operator_calls() as calls:
            ours = {name: g.full_tensor() for name, g in gradients_of(model, tokens).items()}
        assert calls.count("moe") == 2
        assert_same_gradients(
            ours, gradients_of(twin, tokens), 1e-3 if dtype.itemsize == 4 else 5e-2
        )
        for each in (model, twin):
            torch.optim.SGD(each.parameters(), lr=1e-3, foreach=False).step()
    moefuse.unpatch(model)
    with operator_calls() as calls:
        gradients_of(model, tokens)
    assert not calls


def test_every_key_is_saved(tmp_path):
    model, twin = patched("qwen2_moe")
    logits_of(model)
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    safetensors.torch.save_model(model, tmp_path / "other.safetensors")
    for name in ("model.safetensors", "other.safetensors"):
        saved = safetensors.torch.load_file(tmp_path / name)
        torch.testing.assert_close(saved, dict(twin.state_dict()), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v3", "gemma4_text"])
def test_patch_inside_autocast(device, name):
    model = build(name).to(device)
    with torch.autocast(device, torch.bfloat16):
        use_patch(model)


def test_training_under_autocast(device):
    model, twin = build("qwen2_moe").to(device), build("qwen2_moe").to(device)
    with torch.autocast(device, torch.bfloat16):
        use_patch(model)
    gradients = []
    for each in (model, twin):
        block, x = last_block(each)[0], probe_inputs()[0].to(device)
        with torch.autocast(device, torch.bfloat16, enabled=each is model):
            y = block(x)
        assert y.dtype == torch.float32
        y.square().sum().backward()
        gradients.append({name: tensor.grad for name, tensor in block.named_parameters()})
    assert_same_gradients(*gradients, bound=3e-2)


def test_a_shallow_copy_runs_its_own_children():
    block = last_block(patched("mixtral")[0])[0]
    other = copy.copy(block)
    other._modules = copy.deepcopy(block._modules)
    other.experts.down_proj.data *= 2
    x = probe_inputs()[0]
    assert torch.equal(other(x), 2 * block(x))


@pytest.mark.parametrize("front", FRONTS)
def test_threads(front):
    model, serial = build("qwen2_moe"), build("qwen2_moe")
    for each in (model, serial):
        FRONTS[front](each)
    batches = probe_inputs()[1].view(8, 1, 6)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda tokens: logits_of(model, tokens), batches))
    assert all(torch.equal(y, logits_of(serial, t)) for y, t in zip(results, batches, strict=True))
