"""`patch` on a gpt-oss that Transformers keeps in MXFP4.

Transformers' own code builds the modules. The Triton kernels that it calls come from the hub and
need a GPU, so a byte shuffle stands in for their layout, and its plain experts for their products.
"""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.integrations import hub_kernels, mxfp4

import moefuse
from float64 import worst_error
from small_models import block_output, blocks_of, build, last_block, probe_inputs
from test_patch import assert_left_alone
from twins import TOKENS

NAMES = ("gate_up_proj", "down_proj")


def swizzled(data):
    layout = SimpleNamespace(unswizzle_data=lambda stored: stored.flip(-1))
    return SimpleNamespace(storage=SimpleNamespace(data=data.flip(-1), layout=layout))


def routing(logits, top_k):
    # The higher id wins a tie, unlike in the library.
    values, places = logits.flip(1).sort(descending=True, stable=True)
    return values[:, :top_k].softmax(1), logits.shape[1] - 1 - places[:, :top_k], None


def forward_on_cpu(block, x):
    """Later releases of Transformers have another kernel from the hub for this."""
    logits = torch.nn.functional.linear(x[0], block.router.weight, block.router.bias)
    weights, ids, _ = routing(logits, block.router.top_k)
    return block.experts(x[0], weights, ids)[None], logits


def as_saved(experts):
    """What `save_pretrained` reads."""
    tensors = [getattr(experts, name) for name in NAMES]
    tensors += [getattr(experts, f"{name}_precision_config").weight_scale for name in NAMES]
    return [tensor.storage.layout.unswizzle_data(tensor.storage.data) for tensor in tensors]


@pytest.fixture
def models(monkeypatch):
    """A model in MXFP4, and one in float32 with the values that its codes stand for."""
    configs = dict.fromkeys(["PrecisionConfig", "FlexCtx", "InFlexData"], SimpleNamespace)
    hub = SimpleNamespace(
        matmul_ogs=SimpleNamespace(**configs), routing=SimpleNamespace(routing=routing)
    )
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *_, **__: hub)
    monkeypatch.setattr(mxfp4, "swizzle_mxfp4", lambda w, scale, _: (swizzled(w), swizzled(scale)))
    monkeypatch.setattr(mxfp4, "megablocks_moe_forward", forward_on_cpu, raising=False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)

    model = build("gpt_oss", torch.bfloat16, intermediate_size=96)
    reference = copy.deepcopy(model).float()
    mxfp4.replace_with_mxfp4_linear(model, transformers.Mxfp4Config())
    for block, twin in zip(blocks_of(model).values(), blocks_of(reference).values(), strict=True):
        experts, plain = block.experts.to_empty(device="cpu").eval(), twin.experts
        for name in NAMES:
            blocks = getattr(experts, name).flatten(2).unflatten(2, (-1, 16))
            codes = torch.randint_like(blocks, 256)
            scales = torch.randint(122, 126, codes.shape[:-1], dtype=torch.uint8)
            mxfp4.swizzle_mxfp4_convertops(codes, scales, experts, name, "cpu", hub)
            getattr(plain, name).data = mxfp4.convert_moe_packed_tensors(codes, scales).float()
            getattr(experts, f"{name}_bias").data = getattr(plain, f"{name}_bias").data.clone()
        experts.forward = lambda x, weights, ids, plain=plain, **_: plain(x.float(), ids, weights)
    return model, reference


def test_it_is_replaced_whole_and_stays_packed(models):
    model, reference = models
    block = last_block(model)[0]
    saved, names = as_saved(block.experts), list(model.state_dict())
    before = StorageWeakRef(block.experts.down_proj.storage.data.untyped_storage())
    assert [outcome.replaced for outcome in moefuse.patch(model).blocks] == ["block"] * 2
    assert before.expired()
    torch.testing.assert_close(as_saved(block.experts), saved)
    assert list(model.state_dict()) == names

    block.experts.forward = None
    x, token_ids = probe_inputs(torch.bfloat16)
    expected = block_output(last_block(reference)[0], x.float(), token_ids).double()
    assert worst_error(block_output(block, x, token_ids), expected) < 1e-2
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert torch.equal(
        model.float().generate(TOKENS, **options), reference.generate(TOKENS, **options)
    )


def test_a_layout_that_is_misread_leaves_the_block_as_it_was(models):
    experts = last_block(models[0])[0].experts
    storage = experts.down_proj.storage
    storage.layout.unswizzle_data = lambda stored: stored
    assert_left_alone(models[0], "output differs")
    assert experts.down_proj.storage is storage
    assert not list(experts.buffers())


def test_unpatch_refuses_it_by_name_and_changes_nothing(models):
    model = models[0]
    moefuse.patch(model)
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=r"model.layers.0.mlp: .* Triton's layout"):
        moefuse.unpatch(model)
    assert [type(module) for module in model.modules()] == kinds


def test_hooks_work_and_gradients_pass_through(models):
    moefuse.patch(models[0])
    gradients = []
    for model in models:
        block = last_block(model.float().requires_grad_(False))[0]
        block.experts.register_forward_hook(lambda module, arguments, y: 2 * y)
        x = probe_inputs()[0].requires_grad_()
        block(x)[0].square().sum().backward()
        gradients.append(x.grad)
    assert worst_error(gradients[0], gradients[1].double()) < 1e-3
