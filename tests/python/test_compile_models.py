"""Transformers' own code under torch.compile(backend="moefuse")."""

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import fusion_table
import moefuse
from fusion_table import FAMILIES, HIDDEN, MODES, counting, make_block
from small_layer import randn


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_fuses_as_recorded_and_keeps_its_output(family, mode):
    rows, compiled, eager = fusion_table.measure(family, mode)
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-4)
    recorded = [row for row in fusion_table.recorded() if row[:2] == [family, mode]]
    assert rows == recorded, "if this is meant, run `make record-fusions`"


@pytest.mark.parametrize(
    ("family", "dtype", "shapes"),
    [
        ("qwen3_moe", torch.bfloat16, [(2, 5), (3, 4)]),
        ("deepseek_v3", torch.float32, [(1, 1)]),
        ("gpt_oss", torch.float32, [(2, 5)]),
    ],
)
def test_the_default_grouped_mm_fuses_into_one_layer(family, dtype, shapes, device):
    dtype = torch.bfloat16 if device == "cuda" else dtype
    if (device, dtype) == ("cpu", torch.bfloat16) and torch.__version__ < "2.11":
        pytest.skip("Transformers then reads addresses, which Dynamo cannot trace")
    block = make_block(family, "grouped_mm").to(device, dtype)
    exact = make_block(family).to(dtype).double()

    def output(block, x):
        return block(x)[0] if family == "gpt_oss" else block(x)

    with counting() as counts:
        compiled = torch.compile(output, backend="moefuse", fullgraph=True, dynamic=len(shapes) > 1)
        for shape in shapes:
            x = randn(*shape, HIDDEN).to(dtype)
            y, expected = compiled(block, x.to(device)), output(exact, x.double())
            errors = (y.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert errors.max() < (1e-5 if dtype == torch.float32 else 2e-2)
    assert counts["layer", "fused"] == 1


@pytest.mark.full
def test_a_model_fuses_as_transformers_loads_it(tmp_path):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": 32, "num_experts": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 32}
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**sizes, initializer_range=0.2)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config._experts_implementation in ("grouped_mm", "auto")
    tokens = torch.arange(9)[None]
    with counting() as counts, torch.no_grad():
        logits = torch.compile(model, backend="moefuse")(tokens, use_cache=False).logits
        torch.testing.assert_close(logits, model(tokens).logits, rtol=1e-4, atol=1e-4)
    assert counts["layer", "fused"] == 2


def test_sorted_experts_that_do_not_fuse_stay_sorted_and_count_once():
    block, x = make_block("mixtral", "grouped_mm"), randn(2, 5, HIDDEN)
    block.experts.act_fn = torch.nn.Tanh()
    before = moefuse.fusion_counts().get("routing", 0)
    compiled = torch.compile(block, backend="moefuse", fullgraph=True)
    with counting() as counts:
        torch.testing.assert_close(compiled(x), block(x))
    with torch.profiler.profile() as profile:
        compiled(x)
    assert "aten::sort" in {event.name for event in profile.events()}
    assert not counts.keys() & {("layer", "fused"), ("experts", "fused")}
    assert moefuse.fusion_counts()["routing"] == before + 1


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs a grouped product on the CPU")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_training_graph_keeps_pytorchs_gradients(checkpointed):
    # Transformers' FP32 stand-in for the grouped product has no backward pass that can be traced.
    block = make_block("qwen3_moe", "grouped_mm").bfloat16().requires_grad_()

    def step(x):
        y = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        # Linear in y, which a fused sum over the slots rounds otherwise.
        return (y * x.detach()).sum()

    def gradients(function):
        x = randn(2, 5, HIDDEN).bfloat16().requires_grad_()
        return torch.autograd.grad(function(x), [x, *block.parameters()])

    with counting() as counts:
        compiled = gradients(torch.compile(step, backend="moefuse", fullgraph=True))
    torch.testing.assert_close(compiled, gradients(step))
    assert not counts.keys() & {("layer", "fused"), ("routing", "fused")}


def test_the_table_has_every_family_and_mode_and_no_other():
    cases = {(family, mode) for family in FAMILIES for mode in MODES}
    assert {(family, mode) for family, mode, *_ in fusion_table.recorded()} == cases


def by_expert(weights, ids):
    order = ids.argsort(dim=-1)
    return ids.gather(-1, order), weights.gather(-1, order)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_a_router_fuses_from_its_own_code_once_for_every_t(family, device):
    block = make_block(family).to(device)
    router = block.router if family == "gpt_oss" else block.gate
    bias = [block.e_score_correction_bias] if family == "minimax_m2" else []
    with counting() as counts:
        compiled = torch.compile(router, backend="moefuse", fullgraph=True, dynamic=True)
        for tokens in (7, 4, 16, 300):
            x = randn(tokens, HIDDEN, seed=tokens).to(device)
            (logits, *choice), (eager_logits, *eager) = compiled(x, *bias), router(x, *bias)
            torch.testing.assert_close(logits, eager_logits)
            torch.testing.assert_close(by_expert(*choice), by_expert(*eager), rtol=1e-5, atol=0)
    assert counts == {("routing", "fused"): 1}


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_bfloat16_block_fuses_with_a_dynamic_batch_and_length(family, device):
    block = make_block(family).to(device, torch.bfloat16)
    exact = make_block(family).bfloat16().double()
    with counting() as counts:
        compiled = torch.compile(block, backend="moefuse", fullgraph=True, dynamic=True)
        for shape in ((2, 5), (3, 4)):
            x = randn(*shape, HIDDEN).bfloat16()
            y, expected = compiled(x.to(device)), exact(x.double())
            assert y.dtype == torch.bfloat16
            errors = (y.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert errors.max() < 2e-2
    assert counts["layer", "fused"] == 1
