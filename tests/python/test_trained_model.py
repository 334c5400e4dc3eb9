"""A trained model says the same patched and unpatched. This downloads 2.7 GB."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

import moefuse
from float64 import worst_error
from test_examples import assert_the_losses_agree, run_example

pytestmark = pytest.mark.full

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Why is the sky blue?"
TEXT = topics["execmodel"]
# Over a few hundred tokens, Transformers' own rounding in bfloat16 moves perplexity by 1%.
TEXT_TOKENS = 2048
# In bfloat16, logits from 16 to 32 lie 0.125 apart.
NEAR_TIE = {torch.float32: 1e-3, torch.bfloat16: 0.5}


@pytest.mark.parametrize("dtype", NEAR_TIE, ids=["fp32", "bf16"])
@torch.no_grad()
def test_text_and_perplexity(dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    text = tokenizer(TEXT, return_tensors="pt").input_ids[:, :TEXT_TOKENS]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )

    def measure():
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(**prompt, max_new_tokens=32, **options)
        tokens = result.sequences[0, prompt.input_ids.shape[1] :]
        perplexity = model(text, labels=text).loss.exp().item()
        print(f"{dtype}, {text.numel()} tokens: {perplexity:.4f} {tokenizer.decode(tokens)!r}")
        return tokens, result.logits, perplexity

    expected, logits, perplexity = measure()
    assert {block.replaced for block in moefuse.patch(model).blocks} == {"block"}
    actual, _, patched_perplexity = measure()

    assert patched_perplexity == pytest.approx(perplexity, rel=0.005)
    for theirs, ours, row in zip(expected, actual, logits, strict=False):
        if ours != theirs:
            assert row[0, theirs] - row[0, ours] <= NEAR_TIE[dtype]
            break


@torch.no_grad()
def test_a_layer_by_its_hub_name():
    layer = moefuse.Layer.from_pretrained(MODEL, layer=5)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    x = torch.randn(1, 32, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    assert worst_error(layer(x), model.model.layers[5].block_sparse_moe.float()(x).double()) < 1e-4


@pytest.mark.filterwarnings("error:moefuse")
def test_lora_on_attention_and_experts_follows_the_unpatched_loss():
    output = run_example("fine_tune.py", MODEL)
    assert "moefuse runs 24 of 24 MoE blocks" in output
    losses = assert_the_losses_agree(output, steps=20)
    assert losses[-4] < 0.8 * losses[0]
