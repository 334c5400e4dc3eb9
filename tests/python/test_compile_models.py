"""Transformers' own code under torch.compile(backend="moefuse")."""

import pytest
import torch

import fusion_table
from fusion_table import FAMILIES, HIDDEN, MODES, counting, make_block
from small_layer import randn


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_fuses_as_recorded_and_keeps_its_output(family, mode):
    rows, compiled, eager = fusion_table.measure(family, mode)
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-4)
    recorded = [row for row in fusion_table.recorded() if row[:2] == [family, mode]]
    assert rows == recorded, "if this is meant, run `make record-fusions`"


def test_the_table_has_every_family_and_mode_and_no_other():
    cases = {(family, mode) for family in FAMILIES for mode in MODES}
    assert {(family, mode) for family, mode, *_ in fusion_table.recorded()} == cases


def by_expert(weights, ids):
    order = ids.argsort(dim=-1)
    return ids.gather(-1, order), weights.gather(-1, order)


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
