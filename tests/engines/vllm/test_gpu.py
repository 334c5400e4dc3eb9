"""Whole engines with CUDA graphs, beside stock vLLM. They all start at once."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

import engine
from models import VOCABULARY, Model

HAS_KERNELS = any(Path(find_spec("vllm").origin).parent.glob("_C*.so"))
pytestmark = pytest.mark.skipif(
    not (HAS_KERNELS and torch.cuda.is_available()), reason="needs a GPU and the whole of vLLM"
)

SIZES = {"experts": 32, "top_k": 4, "hidden": 512, "width": 256, "layers": 2}
MODELS = {
    "qwen3": (Model("qwen3", "fp8", **SIZES), "fp8, gate, top-k and experts"),
    "deepseek": (Model("deepseek", "fp8", **SIZES), "fp8, gate, top-k and experts"),
    "gpt_oss": (Model("gpt_oss", "gpt_oss", **SIZES | {"width": 288}), "mxfp4, top-k and experts"),
    "mixtral": (Model("mixtral", "bf16", **SIZES), "bf16, top-k and experts"),
}
_RANDOM = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(VOCABULARY, (n,), generator=_RANDOM).tolist() for n in (3, 17, 40, 64, 90)]
SMALL = {
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 64 << 20,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
}
# Five texts leave three rows of padding in the graph for eight.
COMPILED = {"cudagraph_capture_sizes": [1, 8]}
UNCOMPILED = {**COMPILED, "mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
# The mean difference from stock in a log-probability. Other experts make it ten times as much.
CLOSE = 0.05


def serve(model, folder):
    """Returns the answer to one request, and the server's log."""
    tokenizer = Tokenizer(WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = {**SMALL, "host": "127.0.0.1", "port": port, "tokenizer": folder, "max_model_len": 128}
    flags["compilation_config"] = json.dumps(UNCOMPILED)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]

    log = folder / "log.txt"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()[-6000:]
                time.sleep(0.5)
            prompt = " ".join(f"w{token}" for token in PROMPTS[1])
            body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
            request = Request(
                f"http://127.0.0.1:{port}/v1/completions",
                json.dumps({**body, "logprobs": 0}).encode(),
                {"Content-Type": "application/json"},
            )
            return json.load(build_opener(ProxyHandler({})).open(request)), log.read_text()
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("engines")
    folders = {name: str(model.save(root / "models" / name)) for name, (model, _) in MODELS.items()}
    first = folders["qwen3"]
    second = str(replace(MODELS["qwen3"][0], seed=1).save(root / "models" / "second"))

    with ThreadPoolExecutor(16) as pool:
        started = {"serve": pool.submit(serve, first, root / "serve")}

        def start(name, model, steps=(), environment=None, graphs=UNCOMPILED, **arguments):
            arguments |= {**SMALL, "compilation_config": graphs}
            given = model, root / name, PROMPTS, [["generate"], *steps], environment
            started[name] = pool.submit(engine.run, *given, **arguments)

        for name, folder in folders.items():
            capture = {"enable_return_routed_experts": True}
            steps = [["erase"]] if name == "qwen3" else []
            start(name, folder, steps, graphs=COMPILED, **capture)
            start(f"stock_{name}", folder, environment={"MOEFUSE_ENABLE": "0"}, **capture)
        invariant = {"VLLM_BATCH_INVARIANT": "1"}
        start("invariant", first, [["alone"]], invariant, attention_backend="FLASH_ATTN")
        steps = [["sleep"], ["reload", second], ["sleep", 2, first]]
        start("training", first, steps, enable_sleep_mode=True)
        yield started


def differences(texts, others):
    """Of log-probabilities, for prompts and for new tokens, as far as the texts are the same."""
    prompts, new = [], []
    for prompt, text, other in zip(PROMPTS, texts, others, strict=True):
        same = int(torch.tensor(text["ids"]).eq(torch.tensor(other["ids"])).cumprod(0).sum())
        gaps = (torch.tensor(text["logprobs"]) - torch.tensor(other["logprobs"])).abs()
        prompts.append(gaps[: len(prompt) - 1])
        # The first new token comes from the prompt's pass, and the others from a graph.
        new.append(gaps[len(prompt) : same - 1])
    return torch.cat(prompts), torch.cat(new)


def test_batch_invariant_mode_gives_the_same_bits_alone(runs):
    (together, alone), lines = runs["invariant"].result()
    assert lines == [f"moefuse runs 2 of 2 MoE layers: {MODELS['qwen3'][1]}."]
    assert alone == together


def test_sleep_and_reloads(runs):
    (first, woken, second, first_again), lines = runs["training"].result()
    assert lines == [f"moefuse runs 2 of 2 MoE layers: {MODELS['qwen3'][1]}."]
    assert woken == first
    print(f"other experts: {differences(first, second)[0].mean():.4f}")
    assert differences(first, second)[0].mean() > 10 * CLOSE
    assert first_again == first


@pytest.mark.parametrize("name", MODELS)
def test_log_probabilities_agree_with_stock(runs, name):
    (texts, *_), lines = runs[name].result()
    (stock,), stock_lines = runs[f"stock_{name}"].result()
    assert lines == [f"moefuse runs 2 of 2 MoE layers: {MODELS[name][1]}."]
    assert stock_lines == []
    prompts, new = differences(texts, stock)
    print(f"{name}: {prompts.mean():.4f} in prompts, {new.mean():.4f} in {len(new)} new tokens")
    assert prompts.mean() < CLOSE
    assert len(new) >= 10
    assert new.mean() < CLOSE


@pytest.mark.parametrize("name", MODELS)
def test_captured_routing_agrees_with_stock(runs, name):
    """But for near ties, which stock decides on logits of 16 bits."""
    pairs = zip(
        PROMPTS, runs[name].result()[0][0], runs[f"stock_{name}"].result()[0][0], strict=True
    )
    same = [
        set(ours[0]) == set(theirs[0])
        for prompt, text, stock in pairs
        for ours, theirs in zip(text["routes"][: len(prompt)], stock["routes"], strict=False)
    ]
    print(f"{name}: {sum(same)} of {len(same)} tokens have the same experts in the first layer")
    assert sum(same) > 0.9 * sum(map(len, PROMPTS))


def test_captured_routing_is_what_ran(runs):
    (_, (whole, needed, too_few)), _ = runs["qwen3"].result()
    assert needed == whole
    assert too_few["logprobs"] != whole["logprobs"]


def test_vllm_serve_answers(runs):
    answer, log = runs["serve"].result()
    assert f"moefuse runs 2 of 2 MoE layers: {MODELS['qwen3'][1]}." in log
    assert answer["usage"]["completion_tokens"] == 8
    offline = runs["training"].result()[0][0][1]
    served = answer["choices"][0]["logprobs"]["token_logprobs"]
    assert served[0] == pytest.approx(offline["logprobs"][len(PROMPTS[1]) - 1], abs=CLOSE)
