"""A whole engine generates with a trained model, on the CPU."""

import pytest
import torch
import vllm
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import engine

pytestmark = pytest.mark.skipif(
    not vllm.__version__.startswith("0.26"), reason="cpu_platform.py has the operators of 0.26"
)

QUESTIONS = (
    "Why is the sky blue during the day, and why does it turn red when the sun goes down?",
    "Write a Python function that returns the first ten prime numbers, and explain how it works.",
    "Translate into French: the old bridge over the river was closed for repairs all last winter.",
    "What is the capital of Japan?",
)
WAYS = {
    "one_rank": {},
    "tensor_parallel": {"tensor_parallel_size": 2},
    "expert_parallel": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}


@pytest.fixture(scope="module")
def granite():
    return snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.fixture(scope="module")
def tokenizer(granite):
    return AutoTokenizer.from_pretrained(granite)


@pytest.fixture(scope="module")
def answers(granite, tokenizer, tmp_path_factory):
    prompts = [tokenizer.encode(f"Question: {question}\nAnswer:") for question in QUESTIONS]
    small = {"enforce_eager": True, "max_num_batched_tokens": 128, "max_num_seqs": 4}
    small |= {"kv_cache_memory_bytes": 64 << 20, "compilation_config": {"custom_ops": ["none"]}}
    variables = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "CUDA_VISIBLE_DEVICES": "-1"}
    steps = [["generate", 12]]
    return {
        way: engine.run(
            granite, tmp_path_factory.mktemp(way), prompts, steps, variables, **small, **more
        )
        for way, more in WAYS.items()
    }


@pytest.fixture(scope="module")
def references(granite, answers):
    """Transformers' log-probabilities for each text that an engine wrote, by dtype."""
    texts = {tuple(text["ids"]) for (texts,), _ in answers.values() for text in texts}
    results = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(granite, dtype=dtype)
        for text in texts:
            ids = torch.tensor(text)
            with torch.no_grad():
                table = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
            results[dtype, text] = table.gather(1, ids[1:, None])[:, 0]
        del model
    return results


@pytest.mark.parametrize("way", WAYS)
def test_log_probabilities_are_as_close_to_fp32_as_transformers_own(answers, references, way):
    (texts,), lines = answers[way]
    assert lines == ["moefuse runs 24 of 24 MoE layers: bf16, top-k and experts."]
    exact, rounded = (
        torch.cat([references[dtype, tuple(text["ids"])] for text in texts])
        for dtype in (torch.float32, torch.bfloat16)
    )
    actual = torch.tensor([value for text in texts for value in text["logprobs"]])
    error, allowed = (actual - exact).abs().mean(), (rounded - exact).abs().mean()
    print(f"{way}: {error:.4f} against {allowed:.4f} in BF16, over {len(exact)} tokens")
    assert error <= 1.5 * allowed


@pytest.mark.parametrize("way", WAYS)
def test_the_answer_makes_sense(answers, tokenizer, way):
    (texts,), _ = answers[way]
    assert "Tokyo" in tokenizer.decode(texts[-1]["ids"])
