"""Patches a Transformers model, and prints tokens per second before and after."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefuse


def generate(model: Any, tokenizer: Any, prompt: str, count: int) -> None:
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    # The first call loads kernels and touches the weights.
    model.generate(**inputs, max_new_tokens=4, do_sample=False)
    start = time.perf_counter()
    tokens = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    text = tokenizer.decode(tokens[0].tolist())
    print(f"{count / (time.perf_counter() - start):.1f} tokens/s: {text!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--prompt", default="A mixture of experts is")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    # Without a device_map, Transformers loads to the CPU and needs no Accelerate.
    placement = {} if arguments.device.type == "cpu" else {"device_map": arguments.device}
    model = AutoModelForCausalLM.from_pretrained(arguments.model, **placement)
    generate(model, tokenizer, arguments.prompt, arguments.tokens)
    print(moefuse.patch(model))
    generate(model, tokenizer, arguments.prompt, arguments.tokens)


if __name__ == "__main__":
    main()
