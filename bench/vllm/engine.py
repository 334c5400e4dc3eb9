"""One engine of the benchmark. `compare.py` starts it, with the environment that it needs."""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path

import torch
import vllm
from vllm import LLM
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.fused_moe import get_config_file_name

import serving
from random_loader import LOAD_FORMAT
from setups import BATCHED_TOKENS, CELLS, DECODE, MOEFUSE, PREFILL, SUITES, Record

ROUNDS = 3
DECODE_STEPS = 48
# A trial is shallow, and leaves the card's memory to the engines beside it.
TRIAL_LAYERS = 2
TRIAL_MEMORY = {"kv_cache_memory_bytes": 1 << 29, "gpu_memory_utilization": 0.02}


def borrow_h200_tuning(folder: Path) -> None:
    """vLLM ships Triton tuning for Qwen3-30B's experts on the H200, but not on the H100."""
    shipped = Path(fused_moe.__file__).with_name("configs")
    name = get_config_file_name(128, 768, "fp8_w8a8", [128, 128])
    h200 = "E=128,N=768,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
    if not (shipped / name).exists():
        shutil.copy(shipped / h200, folder / name)
        os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)


def start(config: Record, contender: str, folder: Path, trial: bool) -> LLM:
    (folder / "config.json").write_text(json.dumps(config))
    borrow_h200_tuning(folder)
    batches = [cell.batch for cell in DECODE]
    return LLM(
        str(folder),
        load_format=LOAD_FORMAT,
        skip_tokenizer_init=True,
        moe_backend="auto" if contender == MOEFUSE else contender,
        max_model_len=2 * PREFILL.prompt_tokens,
        max_num_seqs=max(batches),
        max_num_batched_tokens=BATCHED_TOKENS,
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": batches},
        **(TRIAL_MEMORY if trial else {}),
    )


def measure(suite: str, contender: str, folder: Path, trial: bool) -> None:
    config = SUITES[suite].config | ({"num_hidden_layers": TRIAL_LAYERS} if trial else {})
    began = time.monotonic()
    results: Record = {"seconds": {}}

    def save(key: str, value: object) -> None:
        """After every result, so that a run which is interrupted keeps what it has."""
        results[key] = value
        results["seconds"][key] = round(time.monotonic() - began, 1)
        (folder / "results.json").write_text(json.dumps(results, indent=1))

    llm = start(config, contender, folder, trial)
    cache = llm.llm_engine.vllm_config.cache_config
    save("system", f"vLLM {vllm.__version__} on {torch.cuda.get_device_name()}")
    save("layers", config["num_hidden_layers"])
    save("kv_cache_blocks", cache.num_gpu_blocks)

    # These also compile whatever each cell needs.
    save("first_tokens", serving.generate(llm, serving.random_prompts(llm, PREFILL), 1))
    for cell in DECODE:
        serving.tokens_per_second(llm, cell, 1)

    rates: dict[str, list[float]] = {cell.name: [] for cell in CELLS}
    for _ in range(1 if trial else ROUNDS):
        for cell in CELLS:
            rates[cell.name].append(serving.tokens_per_second(llm, cell, DECODE_STEPS))
        save("tokens_per_second", rates)

    [batch_64] = (cell for cell in DECODE if cell.batch == 64)
    save("routing_spread", serving.routing_spread(llm, batch_64, config["num_experts_per_tok"]))
    # Last, since a process that has been profiled may stay slower.
    save("kernels", {cell.name: serving.kernels_of_a_step(llm, cell) for cell in CELLS})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("contender")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trial", action="store_true")
    options = parser.parse_args()
    # Every engine imports vLLM at once, and then waits for its turn on the card.
    if sys.stdin.readline():
        measure(options.suite, options.contender, options.folder, options.trial)
        # The next engine is waiting, and vLLM's teardown takes seconds.
        os._exit(0)


if __name__ == "__main__":
    main()
