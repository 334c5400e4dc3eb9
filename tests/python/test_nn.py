"""moefuse.nn.MoE under what PyTorch does to modules."""

import copy
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils import parametrize, prune

import moefuse
from moefuse.nn import MoE
from operator_cases import CASES, ROUTING, E, H, K, T, error, in_float64, make
from small_layer import make_layer, make_weights, randn, to_numpy, tokens
from small_models import last_block, probe_inputs
from test_published_formats import FORMATS, publish

CASE = CASES["skipped rows"]
X, TENSORS, _ = make(CASE)
SKIP = TENSORS.pop("skip")


def layer_of(tensors):
    def experts(prefix):
        names = "gate_up", "down", "gate_up_bias", "down_bias"
        return moefuse.Experts(**{name: tensors.get(prefix + name) for name in names})

    shared = {"shared": experts("shared."), "shared_gate": tensors["shared_gate"]}
    return moefuse.Layer(tensors["router_weight"], ROUTING, experts(""), **shared)


def expected(x=X, **changed):
    return layer_of(TENSORS | changed)(x)


@pytest.fixture
def moe():
    return MoE(layer_of({name: tensor.clone() for name, tensor in TENSORS.items()}))


@pytest.mark.parametrize("convert", [torch.clone, to_numpy])
def test_each_tensor_becomes_a_parameter_in_the_same_memory(convert):
    layer = layer_of({name: convert(tensor) for name, tensor in TENSORS.items()})
    moe = MoE(layer)
    assert moe.state_dict().keys() == {name.replace(".", "_") for name in TENSORS}
    assert all(parameter.requires_grad for parameter in moe.parameters())
    moe(X).square().sum().backward()
    torch.optim.SGD(moe.parameters(), lr=1e-3).step()
    assert torch.equal(layer(X), moe(X))
    assert moe(X).square().sum() < expected().square().sum()


def test_read_only_arrays_are_copied_since_training_writes():
    arrays = {name: to_numpy(tensor) for name, tensor in TENSORS.items()}
    arrays["down"].flags.writeable = False
    moe = MoE(layer_of(arrays))
    moe.down.data.zero_()
    assert arrays["down"].any()


def test_gradients_are_those_of_float64(moe):
    y, ids, weights = moe(X, skip=SKIP, return_routing=True)
    exact = {name: tensor.double().requires_grad_() for name, tensor in TENSORS.items()}
    for y_, weights_ in ((y, weights), in_float64(CASE, X.double(), exact | {"skip": SKIP}, ids)):
        (y_.square().sum() + weights_[:, 0].sum()).backward()
    for name, tensor in exact.items():
        assert error(getattr(moe, name.replace(".", "_")).grad, tensor.grad) < 1e-5


def test_a_call_takes_a_layers_keywords_with_any_leading_axes(moe):
    x, replay = X.view(2, -1, H).transpose(0, 1), (torch.arange(T * K) % E).view(-1, 2, K)
    results = []
    for call in (moe, lambda x, **named: layer_of(TENSORS)(x.contiguous(), **named)):
        record = torch.empty_like(replay), torch.empty(replay.shape)
        counts = torch.ones(E, dtype=torch.int64)
        y = call(x, replay=replay, skip=SKIP.view(-1, 2), record=record, counts=counts)
        results.append((y, record, counts))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(moe(X[3]), expected()[3])
    assert moe(X[:0].view(0, 3, H)).shape == (0, 3, H)


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"skip": SKIP[1:]}, r"skip: expected the leading axes of x, \[24\]"),
        ({"counts": torch.zeros(E)}, "counts: expected torch.int64 of shape"),
        ({"record": (torch.zeros(T, K), torch.zeros(T, K))}, "record.ids: expected"),
        ({"token_ids": torch.arange(T)}, "token_ids: expected none"),
    ],
)
def test_a_wrong_keyword_is_named(moe, named, message):
    with pytest.raises(ValueError, match=message):
        moe(X, **named)


def test_it_takes_only_a_layer():
    with pytest.raises(ValueError, match=r"layer: expected a moefuse\.Layer, got Experts"):
        MoE(moefuse.Experts(TENSORS["gate_up"], TENSORS["down"]))


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_meta(module):
    empty = copy.deepcopy(module).to("meta")
    assert empty(X.to("meta")).shape == X.shape
    empty.to_empty(device="cpu").load_state_dict(module.state_dict())
    return empty


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded, through_meta],
)
def test_a_copy_has_weights_of_its_own(moe, duplicate):
    moe(X)
    twin = duplicate(moe)
    moe.down.data.mul_(2)
    assert torch.equal(twin(X), expected())
    assert torch.equal(moe(X), expected(down=TENSORS["down"] * 2))


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return weight * 2


def pruned(moe, down):
    prune.custom_from_mask(moe, "down", torch.ones_like(down))
    moe.down_orig.data.mul_(2)


CHANGES = {
    "assigned": lambda moe, down: setattr(moe, "down", torch.nn.Parameter(down)),
    "loaded": lambda moe, down: moe.load_state_dict({"down": down}, strict=False),
    "loaded by assignment": lambda moe, down: moe.load_state_dict({"down": down}, False, True),
    "shared memory": lambda moe, down: moe.share_memory().down.data.copy_(down),
    "parametrised": lambda moe, down: parametrize.register_parametrization(moe, "down", Doubled()),
    "pruned": pruned,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_reads_the_weights_that_the_module_has_now(moe, change):
    moe(X)
    CHANGES[change](moe, TENSORS["down"] * 2)
    y = moe(X)
    assert torch.equal(y, expected(down=TENSORS["down"] * 2))
    y.sum().backward()
    assert all(parameter.grad.any() for parameter in moe.parameters())


def test_a_tensor_may_be_added_or_taken_away(moe):
    moe.down_bias, moe.shared_down_bias = torch.nn.Parameter(randn(E, H)), None
    assert torch.equal(moe(X), expected(down_bias=randn(E, H), **{"shared.down_bias": None}))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_function_transforms_raise(moe, transform):
    with pytest.raises(RuntimeError):
        transform(lambda x: moe(x).sum())(X)


def test_a_functional_call_reads_the_weights_that_it_is_given(moe):
    changed = {"down": TENSORS["down"] * 2}
    assert torch.equal(torch.func.functional_call(moe, changed, X), expected(**changed))


def test_it_moves_and_casts(moe, device):
    cast = {name: tensor.to(device, torch.bfloat16) for name, tensor in TENSORS.items()}
    moe(X)
    assert torch.equal(moe.to(device, torch.bfloat16)(X.to(device)), expected(X.to(device), **cast))
    with pytest.raises(ValueError, match="float64"):
        moe.double()(X.to(device))


def test_quantised_experts_are_frozen_and_never_cast(device):
    moe = MoE(make_layer(make_weights())).to(device, torch.bfloat16)
    trained = {name for name, parameter in moe.named_parameters() if parameter.requires_grad}
    assert trained == {"router_weight", "selection_bias"}
    weights = make_weights(lambda tensor: tensor.to(device))
    weights["selection_bias"] = weights["selection_bias"].bfloat16().float()
    x = tokens(5).to(device)
    assert torch.equal(moe(x), make_layer(weights)(x))


@pytest.mark.parametrize("name", ["int4 with zero points", "nvfp4", "int8 in words"])
def test_all_of_a_formats_tensors_are_kept_frozen_and_copied(name):
    x, tensors, _ = make(CASES[name])
    stored = {name: t for name, t in tensors.items() if not name.startswith(("shared", "router"))}
    experts = moefuse.Experts(**stored, format=CASES[name].experts.options.format)
    layer = moefuse.Layer(tensors["router_weight"], ROUTING, experts)
    moe = MoE(layer)
    assert moe.state_dict().keys() == {"router_weight", *stored}
    trained = {name for name, parameter in moe.named_parameters() if parameter.requires_grad}
    assert trained == {"router_weight"} | {name for name in stored if name.endswith("_bias")}
    copies = pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer), copy.deepcopy(moe).float()
    exported = torch.export.export(moe, (x,)).module()
    for call in (moe, exported, *copies):
        assert torch.equal(call(x), layer(x))
    cast = moe.half().state_dict()
    assert all(cast[name].dtype == stored[name].dtype for name in stored.keys() - trained)


def test_autocast_changes_nothing_on_the_cpu(moe):
    with torch.autocast("cpu"):
        assert torch.equal(moe(X), expected())
        assert torch.equal(moe(X.bfloat16()), expected(X.bfloat16()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda moe: torch.export.export(moe, (X,)).module(),
        lambda moe: torch.compile(moe, backend="moefuse", fullgraph=True),
        pytest.param(
            lambda moe: torch.jit.trace(moe, X),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="PyTorch has dropped it"
            ),
        ),
        pytest.param(lambda moe: torch.compile(moe, fullgraph=True), marks=pytest.mark.full),
    ],
    ids=["export", "moefuse", "jit", "inductor"],
)
def test_a_traced_module_reads_its_own_weights(moe, trace):
    traced = trace(moe)
    with torch.no_grad():
        traced(X)
        next(p for name, p in traced.named_parameters() if name.split(".")[-1] == "down").mul_(2)
        assert torch.equal(traced(-X), expected(-X, down=TENSORS["down"] * 2))


def test_threads_share_it(moe):
    def gradient(scale):
        return torch.autograd.grad(moe(X * scale).sum(), moe.router_weight)[0]

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(gradient, range(8)), map(gradient, range(8))))


def test_a_layer_from_a_checkpoint_trains_and_leaves_the_file_alone(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    sizes |= {"num_experts": 4, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 8}
    model = transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**sizes))
    model.save_pretrained(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    layer, block = moefuse.Layer.from_pretrained(tmp_path), model.model.layers[0].mlp
    moe, x = MoE(layer), randn(1, 5, 64)
    for module in (moe, block):
        module(x).sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    assert error(moe(x), block(x)) < 1e-5
    assert torch.equal(layer(x), moe(x))
    assert (tmp_path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_pass_through_each_published_format(tmp_path, format):
    block = last_block(publish(tmp_path, format))[0]
    layer = moefuse.Layer.from_pretrained(tmp_path, layer=1)
    x = probe_inputs()[0]
    with torch.no_grad():
        assert torch.equal(MoE(layer)(x), layer(x))
    x.requires_grad_()
    outputs = MoE(layer)(x), block(x)
    assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs)) < 1e-4


def train_a_shard(rank, ranks, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    try:
        whole = torch.nn.Sequential(*(copy.deepcopy(MoE(layer_of(TENSORS))) for _ in range(2)))
        sharded, mesh = copy.deepcopy(whole), init_device_mesh("cpu", (ranks,))
        for module in (*sharded, sharded):
            fully_shard(module, mesh=mesh)
        for model, x in ((whole, X), (sharded, X.chunk(ranks)[rank])):
            for _ in range(2):
                model.zero_grad()
                model(x).square().mean().backward()
                torch.optim.SGD(model.parameters(), lr=1).step()
        for shard, parameter in zip(sharded.parameters(), whole.parameters(), strict=True):
            assert error(shard.grad.full_tensor(), parameter.grad) < 1e-4
    finally:
        dist.destroy_process_group()
    # Gloo's thread may still hold a tensor, and aborts if it frees that while Python shuts down.
    os._exit(0)


@pytest.mark.full
def test_fsdp2_on_two_ranks_trains_as_one_process_does(tmp_path):
    torch.multiprocessing.spawn(train_a_shard, (2, tmp_path), nprocs=2)
