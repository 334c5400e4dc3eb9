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
from transformers import AutoModelForCausalLM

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
_LENGTHS = 3, 17, 40, 64, 90, 9, 28
PROMPTS = [torch.randint(VOCABULARY, (n,), generator=_RANDOM).tolist() for n in _LENGTHS]
SMALL = {
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 64 << 20,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
}
# Seven texts leave a row of padding in the graph for eight.
COMPILED = {"cudagraph_capture_sizes": [1, 8]}
UNCOMPILED = {**COMPILED, "mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
# The mean difference from stock in a log-probability. Other experts make it ten times as much.
CLOSE = 0.05
# By default vLLM rounds FP8 scales up to powers of two. Its errors are then others than moefuse's,
# so only FP32 can judge between the two.
EXACT_SCALES = {"VLLM_USE_DEEP_GEMM_E8M0": "0"}
STOCK = {"MOEFUSE_ENABLE": "0"}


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
            start(name, folder, [["erase"]], EXACT_SCALES, COMPILED, **capture)
            start(f"stock_{name}", folder, environment=STOCK | EXACT_SCALES, **capture)
        start("default_deepseek", folders["deepseek"])
        start("stock_default_deepseek", folders["deepseek"], environment=STOCK)
        invariant = {"VLLM_BATCH_INVARIANT": "1"}
        start("invariant", first, [["alone"]], invariant, attention_backend="FLASH_ATTN")
        steps = [["sleep"], ["reload", second], ["sleep", 2, first]]
        start("training", first, steps, enable_sleep_mode=True)
        yield started


def differences(texts, others, same_routes=False):
    """Of log-probabilities, for prompts and for new tokens, as far as the texts are the same."""
    prompts, new = [], []
    for prompt, text, other in zip(PROMPTS, texts, others, strict=True):
        same = int(torch.tensor(text["ids"]).eq(torch.tensor(other["ids"])).cumprod(0).sum())
        gaps = (torch.tensor(text["logprobs"]) - torch.tensor(other["logprobs"])).abs()
        counts = torch.arange(len(gaps)) < same - 1
        if same_routes:
            ours, theirs = (torch.tensor(one["routes"]).sort().values for one in (text, other))
            counts &= (ours == theirs).flatten(1).all(1)
        # The first new token comes from the prompt's pass, and the others from a graph.
        is_new = torch.arange(len(gaps)) >= len(prompt)
        prompts.append(gaps[counts & ~is_new])
        new.append(gaps[counts & is_new])
    return torch.cat(prompts), torch.cat(new)


@torch.no_grad()
def error(reference, texts):
    """The mean difference from Transformers' log-probabilities."""
    gaps = []
    for text in texts:
        ids = torch.tensor(text["ids"])
        table = reference(ids[None]).logits[0, :-1].log_softmax(-1)
        gaps.append(table.gather(1, ids[1:, None])[:, 0] - torch.tensor(text["logprobs"]))
    return torch.cat(gaps).abs().mean()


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
    # Rounding to FP8 in one layer tips near ties in the next. A DeepSeek token that gets another
    # expert moves by 0.3, so the test below judges those.
    prompts, new = differences(texts, stock, same_routes=name == "deepseek")
    print(f"{name}: {prompts.mean():.4f} in prompts, {new.mean():.4f} in {len(new)} new tokens")
    assert len(prompts) > sum(_LENGTHS) / 2
    assert prompts.mean() < CLOSE
    assert len(new) >= 10
    assert new.mean() < CLOSE


@pytest.mark.parametrize("name", [*MODELS, "default_deepseek"])
def test_log_probabilities_are_as_close_to_fp32_as_stocks(runs, tmp_path, name):
    model, _ = MODELS[name.removeprefix("default_")]
    reference = AutoModelForCausalLM.from_pretrained(
        model.save_exact(tmp_path / name), dtype=torch.float32
    )
    ours, stock = (error(reference, runs[run].result()[0][0]) for run in (name, f"stock_{name}"))
    print(f"{name}: {ours:.4f} from FP32, and stock {stock:.4f}")
    # Both would be equally far from a reference that is another model.
    assert stock < 2 * CLOSE
    assert ours < 1.5 * stock


# Stock returns zeros for gpt-oss.
@pytest.mark.parametrize("name", ["qwen3", "deepseek", "mixtral"])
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


@pytest.mark.parametrize("name", MODELS)
def test_captured_routing_is_what_ran(runs, name):
    (_, (whole, needed, too_few)), _ = runs[name].result()
    assert needed == whole
    assert too_few["logprobs"] != whole["logprobs"]


def test_vllm_serve_answers(runs):
    answer, log = runs["serve"].result()
    assert f"moefuse runs 2 of 2 MoE layers: {MODELS['qwen3'][1]}." in log
    assert answer["usage"]["completion_tokens"] == 8
    offline = runs["training"].result()[0][0][1]
    served = answer["choices"][0]["logprobs"]["token_logprobs"]
    assert served[0] == pytest.approx(offline["logprobs"][len(PROMPTS[1]) - 1], abs=CLOSE)
