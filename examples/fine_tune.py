"""Trains a LoRA on attention and experts, before and after `patch`, and prints the losses."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefuse


def train(model: Any, batches: torch.Tensor, every: int) -> list[float]:
    """Returns each step's loss, and leaves the model without the adapter."""
    experts = [name for name, _ in model.named_modules() if name.endswith(".experts")][::every]
    config = peft.LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj"],
        target_parameters=[
            f"{name}.{m}" for name in experts for m in ("gate_up_proj", "down_proj")
        ],
    )
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config).train()
    optimiser = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], lr=3e-4)
    losses = []
    for batch in batches:
        loss = adapted(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    adapted.unload()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--text", type=Path, help="a file; by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=32, help="in each step")
    parser.add_argument("--every", type=int, default=4, help="adapt the experts of every Nth block")
    arguments = parser.parse_args()

    text = arguments.text.read_text("utf-8-sig") if arguments.text else topics["execmodel"]
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text)
    # Four batches in turn, so that the loss shows the adapter learning them.
    if len(tokens) < 4 * arguments.tokens:
        parser.error(f"the text has {len(tokens)} tokens, and {4 * arguments.tokens} are needed")
    batches = torch.tensor(tokens[: 4 * arguments.tokens]).view(4, 1, -1)
    batches = batches[torch.arange(arguments.steps) % 4].to(arguments.device)

    dtype = torch.float32 if arguments.device.type == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(arguments.device)
    before = train(model, batches, arguments.every)
    print(moefuse.patch(model))
    after = train(model, batches, arguments.every)
    for step, (theirs, ours) in enumerate(zip(before, after, strict=True), 1):
        print(f"step {step:2}: Transformers {theirs:.4f}, moefuse {ours:.4f}")


if __name__ == "__main__":
    main()
