"""The operator as PyTorch sees it: no state, and no surprise for tracers."""

import gc
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import moefuse
from moefuse._torch import OLDEST_PYTORCH, forward, moe, output, route
from operator_cases import CASES, ROUTING, E, K, T, is_trainable, make
from small_layer import needs_gpu

PLAIN = CASES["plain"].spec


def placed(name, device="cpu"):
    x, tensors, _ = make(CASES[name], torch.bfloat16)
    return x.to(device), {name: tensor.to(device) for name, tensor in tensors.items()}


def by_a_new_layer(x, tensors):
    experts = moefuse.Experts(tensors["gate_up"], tensors["down"])
    return moefuse.Layer(tensors["router_weight"], ROUTING, experts)(x)


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "name",
    [
        "skipped rows",
        pytest.param("given ids", marks=pytest.mark.full),
        pytest.param("gpt-oss", marks=pytest.mark.full),
        pytest.param("mxfp4", marks=pytest.mark.full),
        pytest.param("identity experts", marks=pytest.mark.full),
    ],
)
def test_opcheck_passes(name, device):
    x, tensors = placed(name, device)
    values = [t.requires_grad_(is_trainable(n, tensors)) for n, t in tensors.items()]
    arguments = x.requires_grad_(), values, " ".join(tensors), CASES[name].spec
    torch.library.opcheck(torch.ops.moefuse.moe, (*arguments, "ids" not in tensors, True))
    if name == "skipped rows":
        torch.library.opcheck(torch.ops.moefuse.route, arguments)


def test_it_gives_the_bits_of_a_layer(device):
    x, tensors = placed("plain", device)
    result = moe(PLAIN, x, tensors)
    assert torch.equal(result.y, by_a_new_layer(x, tensors))
    with torch.no_grad():
        assert torch.equal(output(PLAIN, x, tensors), result.y)


@pytest.mark.parametrize("name", ["plain", "sigmoid in groups", "a router input", "skipped logits"])
def test_route_gives_the_layers_bits_with_or_without_experts(name, device):
    x, tensors = placed(name, device)
    ran = moe(CASES[name].spec, x, tensors)[1:3]
    for given in (tensors, {n: t for n, t in tensors.items() if n not in ("gate_up", "down")}):
        torch.testing.assert_close(route(CASES[name].spec, x, given), ran, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["replay", "identity experts", "given ids, mapped and skipped"])
def test_counts_are_those_of_the_ids_that_ran(name, device):
    x, tensors = placed(name, device)
    result = moe(CASES[name].spec, x, tensors, count=True)
    experts = E + CASES[name].experts.options.identity_experts
    ids = result.ids[~tensors["skip"]] if "skip" in tensors else result.ids
    assert result.counts.tolist() == [int((ids == expert).sum()) for expert in range(experts)]


CHANGES = {
    "in place": lambda t: t.mul_(2),
    "new memory": lambda t: setattr(t, "data", t * 2),
    "moved storage": lambda t: t.untyped_storage().resize_(2 * t.untyped_storage().nbytes()),
    "other strides at one address": lambda t: t.as_strided_(t.shape, (0, *t.stride()[1:])),
    "another dtype at one address": lambda t: setattr(t, "data", t.data.view(torch.float16)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_reads_the_tensors_as_they_are_now(change):
    x, tensors = placed("plain")
    moe(PLAIN, x, tensors)
    for name in ("gate_up", "down"):
        CHANGES[change](tensors[name])
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    assert torch.equal(moe(PLAIN, x, tensors).y, by_a_new_layer(x, copies))


@pytest.mark.parametrize(("name", "offset"), [("x", 0), ("down", 0), ("down", 1)])
def test_a_tensor_whose_storage_was_freed_is_an_error(name, offset):
    x, tensors = placed("plain")
    tensors["x"] = x
    tensors[name] = torch.stack([tensors[name]] * 2)[offset]
    freed, x = tensors[name], tensors.pop("x")
    moe(PLAIN, x, tensors)
    freed.untyped_storage().resize_(0)
    # A failure must not print the tensors.
    try:
        moe(PLAIN, x, tensors)
        message = "it ran"
    except ValueError as error:
        message = str(error)
    assert message.startswith(f"{name}: ")


def test_it_keeps_no_weights_alive_and_only_so_many_layers(monkeypatch):
    monkeypatch.setattr(forward, "_MAX_LAYERS", 3)
    monkeypatch.setattr(forward, "_layers", OrderedDict())
    sets = [placed("plain") for _ in range(5)]
    storages = [StorageWeakRef(t.untyped_storage()) for _, ts in sets for t in ts.values()]
    assert len({moe(PLAIN, *arguments).y.sum().item() for arguments in sets}) == 1
    assert len(forward._layers) == 3
    del sets
    gc.collect()
    assert all(storage.expired() for storage in storages)
    del storages
    assert not forward._layers


def test_a_16_bit_selection_bias_is_read_anew_by_the_same_layer(device):
    x, tensors = placed("sigmoid in groups", device)
    spec, bias = CASES["sigmoid in groups"].spec, tensors["selection_bias"].requires_grad_()
    with torch.inference_mode():
        before = moe(spec, x, tensors).ids
    kept = list(forward._layers)
    bias.data.neg_()
    after = moe(spec, x, tensors).ids
    assert set(forward._layers) <= set(kept)
    assert not torch.equal(after, before)
    assert torch.equal(after, moe(spec, x, tensors | {"selection_bias": bias.float()}).ids)


def test_threads_with_weights_of_their_own_get_their_own_results(monkeypatch):
    monkeypatch.setattr(forward, "_MAX_LAYERS", 2)
    monkeypatch.setattr(forward, "_layers", OrderedDict())
    x, tensors = placed("plain")

    def is_right(factor):
        own = tensors | {"down": tensors["down"] * factor}
        return torch.equal(moe(PLAIN, x, own).y, by_a_new_layer(x, own))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(40)))


def test_inputs_may_have_any_strides(device):
    x, tensors = placed("replay", device)
    turned = tensors | {"replay": tensors["replay"].T.contiguous().T}
    spec = CASES["replay"].spec
    assert torch.equal(moe(spec, x.T.contiguous().T, turned).y, moe(spec, x, tensors).y)
    assert torch.equal(moe(spec, x[:1].expand(T, -1), tensors).y[0], moe(spec, x, tensors).y[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate": torch.ones(1)}, "gate: expected only tensors that this call reads"),
        ({"shared_gate": torch.ones(1)}, "shared_gate: expected only tensors"),
        ({"down": None}, "down: expected a tensor, got none"),
        ({"ids": torch.ones(T, K), "weights": torch.ones(T, K)}, "router_weight: expected only"),
        (
            {"down": torch.empty(1, device="meta")},
            "down: expected a tensor on cpu, like x, got meta",
        ),
        ({"replay": torch.ones(T, K)}, "replay: expected"),
    ],
)
def test_a_wrong_tensor_is_named(change, message):
    x, tensors = placed("plain")
    with pytest.raises(ValueError, match=message):
        moe(PLAIN, x, {name: t for name, t in (tensors | change).items() if t is not None})


@pytest.mark.parametrize("spec", ["", "[]", PLAIN.replace("precise", "from_a_later_release")])
def test_an_unknown_spec_is_refused(spec):
    with pytest.raises(ValueError, match="spec: expected one that this release wrote"):
        moe(spec, *placed("plain"))


class Block(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.tensors = torch.nn.ParameterDict(tensors)

    def forward(self, x):
        return output(PLAIN, x, dict(self.tensors.items()))


@pytest.mark.full
def test_an_exported_program_runs_and_trains_in_another_process(tmp_path):
    x, tensors = placed("plain")
    block, tokens = Block(tensors), ({0: torch.export.Dim("tokens")},)
    for strict in (False, True):
        # Without gradients the routing is not recorded, and a backward pass has to repeat it.
        with torch.set_grad_enabled(strict):
            program = torch.export.export(block, (x,), dynamic_shapes=tokens, strict=strict)
        torch.export.save(program, tmp_path / f"{strict}.pt2")
    block.tensors["down"].data.mul_(2)
    y = block(x[:5])
    torch.save((x[:5], y, *torch.autograd.grad(y.sum(), block.tensors["gate_up"])), tmp_path / "io")
    code = """
import sys, moefuse, torch
x, expected, gradient = torch.load(f"{sys.argv[1]}/io")
for strict in (False, True):
    block = torch.export.load(f"{sys.argv[1]}/{strict}.pt2").module()
    block.get_parameter("tensors.down").data.mul_(2)
    y = block(x)
    y.sum().backward()
    print(y.equal(expected), block.get_parameter("tensors.gate_up").grad.equal(gradient))
"""
    done = python(code, tmp_path)
    assert done.stdout.split() == ["True"] * 4, done.stderr


@pytest.mark.full
@pytest.mark.parametrize("imports", ["torch, moefuse", "moefuse, tvm_ffi, torch"])
def test_importing_the_package_registers_it(imports):
    done = python(f"import {imports}; print(torch.ops.moefuse.moe.default)")
    assert done.stdout.strip() == "moefuse.moe.default", done.stderr


def test_an_older_pytorch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    monkeypatch.delitem(sys.modules, "moefuse._torch.registration")
    with pytest.raises(ImportError, match=f"needs PyTorch {OLDEST_PYTORCH} or later, got 2.6.0"):
        __import__("moefuse._torch.registration")


@needs_gpu
def test_a_captured_call_follows_its_tensors():
    x, tensors = placed("plain", "cuda")
    moe(PLAIN, x, tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = moe(PLAIN, x, tensors).y
    forward._layers.clear()
    x.neg_()
    tensors["down"].mul_(2)
    graph.replay()
    assert torch.equal(y, by_a_new_layer(x, tensors))


@needs_gpu
def test_compiled_cuda_graphs_may_make_the_first_call():
    x, tensors = placed("sigmoid in groups", "cuda")
    spec, block = CASES["sigmoid in groups"].spec, Block(tensors)

    def both(rows):
        weights = dict(block.tensors.items())
        router = {name: weights[name] for name in ("router_weight", "selection_bias")}
        return output(spec, rows, weights), *route(spec, rows, router)

    compiled = torch.compile(both, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(4):
            tensors["selection_bias"].neg_()
            torch.testing.assert_close(compiled(x), moe(spec, x, tensors)[:3], rtol=0, atol=0)
