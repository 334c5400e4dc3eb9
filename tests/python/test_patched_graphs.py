"""A patched model under the compiler, export, tracing and CUDA graphs."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from float64 import worst_error
from small_layer import needs_gpu
from small_models import MODELS, block_output, blocks_of, build, last_block, probe_inputs
from twins import (
    FRONTS,
    ON_EXPERTS,
    TOKENS,
    assert_same_gradients,
    assert_same_logits,
    gradients_of,
    patched,
    with_lora,
)


@pytest.mark.parametrize(
    "name",
    ["gpt_oss", *(pytest.param(n, marks=pytest.mark.full) for n in ("deepseek_v3", "gemma4_text"))],
)
def test_compiles_as_one_graph(name):
    torch.compiler.reset()
    model, original = patched(name)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_logits(compiled, original)
    ours = {key.removeprefix("_orig_mod."): value for key, value in gradients_of(compiled).items()}
    assert_same_gradients(ours, gradients_of(original))


@pytest.mark.parametrize("name", ["qwen2_moe", "nemotron_h:latent"])
def test_blocks_that_share_compiled_code_keep_their_own_weights(name):
    torch.compiler.reset()
    x = probe_inputs()[0]
    with torch.no_grad():
        for block in blocks_of(patched(name)[0]).values():
            compiled = torch.compile(block, fullgraph=True, backend="eager")
            assert torch.equal(compiled(x), block(x))
            block.bfloat16()
            assert torch.equal(compiled(x.bfloat16()), block(x.bfloat16()))


@pytest.mark.full
@pytest.mark.parametrize("front", FRONTS)
def test_compiles_with_an_adapter_on_the_experts(front):
    torch.compiler.reset()
    models = build("mixtral"), build("mixtral")
    FRONTS[front](models[0])
    ours, theirs = (last_block(with_lora(each, **ON_EXPERTS))[0] for each in models)
    x = probe_inputs()[0]
    assert worst_error(torch.compile(ours, backend="eager")(x), theirs(x).double()) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_every_familys_graph_has_one_call_of_the_operator(name):
    def count_calls(graph, _):
        calls.extend(node for node in graph.graph.nodes if "moefuse" in str(node.target))
        return graph

    torch.compiler.reset()
    block, calls = last_block(patched(name)[0])[0], []
    y = torch.compile(block_output, fullgraph=True, backend=count_calls)(block, *probe_inputs())
    assert len(calls) == 1
    assert torch.equal(y, block_output(block, *probe_inputs()))


@pytest.mark.full
def test_compiles_with_inductor():
    torch.compiler.reset()
    model, original = patched("qwen2_moe")
    assert_same_logits(torch.compile(model, fullgraph=True), original)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fp32", "refused"])
@pytest.mark.parametrize("child", ["gate", "experts"])
def test_a_block_with_a_hook_compiles_as_one_graph(child, dtype):
    def double(module, arguments, result):
        return (result[0], 2 * result[1], result[2]) if child == "gate" else 2 * result

    torch.compiler.reset()
    model, original = (each.to(dtype) for each in patched("qwen2_moe"))
    # Transformers' eager experts do not compile.
    model.set_experts_implementation("batched_mm")
    blocks, x = [last_block(each)[0] for each in (model, original)], probe_inputs(dtype)[0][:, :4]
    for block in blocks:
        getattr(block, child).register_forward_hook(double)
    y = torch.compile(blocks[0], fullgraph=True, backend="eager")(x.contiguous())
    assert worst_error(y, blocks[1](x.contiguous()).double()) < 1e-4


@pytest.mark.full
@torch.no_grad()
def test_router_logits_from_a_compiled_model():
    torch.compiler.reset()
    model, original = patched("mixtral")
    options = {"output_router_logits": True, "use_cache": False}
    # Transformers installs its hooks in the first such call.
    model(TOKENS, **options)
    ours = torch.compile(model.model, fullgraph=True, backend="eager")(TOKENS, **options)
    torch.testing.assert_close(
        ours.router_logits, original(TOKENS, **options).router_logits, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("front", FRONTS)
def test_an_exported_block_reads_its_own_weights(front, strict):
    model = build("qwen2_moe")
    FRONTS[front](model)
    block, x = last_block(model)[0], probe_inputs()[0]
    shapes = {"hidden_states": {1: torch.export.Dim("tokens")}}
    program = torch.export.export(block, (x,), dynamic_shapes=shapes, strict=strict)
    assert "moefuse.moe" in str(program.graph)
    exported, x = copy.deepcopy(program.module()), x[:, :5].contiguous()
    expected = block(x)
    block.experts.down_proj.data.zero_()
    assert torch.equal(exported(x), expected)


@pytest.mark.full
def test_an_exported_block_runs_in_another_process(tmp_path):
    block, x = last_block(patched("qwen2_moe")[0])[0], probe_inputs()[0]
    torch.export.save(torch.export.export(block, (x,)), tmp_path / "block.pt2")
    torch.save((x, block(x).detach()), tmp_path / "case.pt")
    code = """
import moefuse, torch
x, y = torch.load("case.pt")
assert torch.equal(torch.export.load("block.pt2").module()(x), y)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:.*torch.jit.trace")
@torch.no_grad()
def test_a_traced_block_follows_its_input():
    block, x = last_block(patched("qwen2_moe")[0])[0], probe_inputs()[0]
    traced = torch.jit.trace(block, x)
    assert torch.equal(traced(-x), block(-x))


@needs_gpu
def test_a_block_in_a_cuda_graph():
    block = last_block(patched("qwen2_moe", torch.bfloat16)[0].cuda())[0]
    x = probe_inputs(torch.bfloat16)[0].cuda()
    expected, graph = block_output(block, -x, None), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block_output(block, x, None)
    x.neg_()
    graph.replay()
    assert torch.equal(y, expected)


@torch.no_grad()
def test_whatever_observes_operators_sees_a_call_without_gradients():
    class Names(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), named=None):
            names.append(str(function))
            return function(*arguments, **(named or {}))

    block, x, names = last_block(patched("qwen2_moe")[0])[0], probe_inputs()[0], []
    with Names():
        assert torch.equal(block(x), torch.enable_grad()(block)(x))
    assert names.count("moefuse.moe.default") == 2
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        block(x)
    assert "moefuse::moe" in [event.name for event in profile.events()]
    for pre_dispatch in (False, True):
        graph = make_fx(lambda x: block(x), pre_dispatch=pre_dispatch)(x)
        assert torch.equal(graph(-x), block(-x))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        block(forward_ad.make_dual(x, x))
