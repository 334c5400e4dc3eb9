"""Patches a Transformers model, and prints tokens per second before and after."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import moefuse


def generate(model: Any, tokenizer: Any, prompt: str, count: int) -> None:
    ids = tokenizer.encode(prompt) if tokenizer else list(prompt.encode())
    inputs = torch.tensor([ids], device=model.device)
    options = {"attention_mask": torch.ones_like(inputs), "do_sample": False}
    # The first call loads kernels and touches the weights.
    model.generate(inputs, max_new_tokens=4, **options)
    start = time.perf_counter()
    ids = model.generate(inputs, min_new_tokens=count, max_new_tokens=count, **options)[0].tolist()
    rate = count / (time.perf_counter() - start)
    print(f"{rate:.1f} tokens/s:", repr(tokenizer.decode(ids)) if tokenizer else "random weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--prompt", default="A mixture of experts is")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--random-weights", action="store_true", help="read config.json alone")
    arguments = parser.parse_args()

    model: Any
    if arguments.random_weights:
        tokenizer, config = None, AutoConfig.from_pretrained(arguments.model)
        with arguments.device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    else:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        # Without a device_map, Transformers loads to the CPU and needs no Accelerate.
        placement = {} if arguments.device.type == "cpu" else {"device_map": arguments.device}
        model = AutoModelForCausalLM.from_pretrained(arguments.model, **placement)
    generate(model, tokenizer, arguments.prompt, arguments.tokens)
    print(moefuse.patch(model))
    generate(model, tokenizer, arguments.prompt, arguments.tokens)


if __name__ == "__main__":
    main()
