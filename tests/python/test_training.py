"""A patched model has the gradients of Transformers' own."""

import pytest
import torch

from small_layer import needs_gpu
from small_models import MODELS, block_output, build, last_block, probe_inputs
from twins import (
    FRONTS,
    TOKENS,
    assert_same_gradients,
    gradients_of,
    logits_of,
    operator_calls,
    patched,
)

pytestmark = pytest.mark.filterwarnings("error:moefuse")


def block_gradients(block, x, token_ids):
    x = x.detach().requires_grad_()
    y = block_output.__wrapped__(block, x, token_ids)
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(2))
    (y * direction.to(y.device)).sum().backward()
    tensors = {"x": x, **dict(block.named_parameters())}
    return {name: t.grad.float().cpu() for name, t in tensors.items() if t.grad is not None}


@pytest.mark.parametrize("name", MODELS)
def test_every_familys_gradients(name):
    ours, theirs = (last_block(model.train())[0] for model in patched(name))
    with operator_calls() as calls:
        gradients = block_gradients(ours, *probe_inputs())
    assert calls == ["moe"]
    assert_same_gradients(gradients, block_gradients(theirs, *probe_inputs()))


@needs_gpu
@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v3", "llama4_text", "longcat_flash"])
def test_gradients_on_cuda(name):
    model, twin = patched(name, torch.bfloat16)
    x, token_ids = probe_inputs(torch.bfloat16)
    ours = block_gradients(last_block(model.cuda())[0], x.cuda(), token_ids.cuda())
    theirs = block_gradients(last_block(twin.float())[0], x.float(), token_ids)
    assert_same_gradients(ours, theirs, bound=3e-2)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss", "minimax_m2"])
def test_the_auxiliary_loss(name, front, checkpointed):
    model, twin = (build(name, router_aux_loss_coef=10.0).train() for _ in range(2))
    FRONTS[front](model)
    if checkpointed:
        model.gradient_checkpointing_enable()
    ours, theirs = (gradients_of(each, output_router_logits=True) for each in (model, twin))
    assert_same_gradients(ours, theirs)


def test_training_has_the_bits_of_inference(device):
    model = patched("qwen2_moe", torch.bfloat16)[0].to(device)
    expected = logits_of(model, TOKENS.to(device))
    for asked in (False, True):
        result = model.train()(TOKENS.to(device), use_cache=False, output_router_logits=asked)
        assert torch.equal(result.logits, expected)


def test_jitter_noise_is_applied_in_training():
    gradients = []
    for model in patched("mixtral", router_jitter_noise=0.5):
        torch.manual_seed(3)
        gradients.append(gradients_of(model.train()))
    assert_same_gradients(*gradients)
