"""Records the routing of a rollout, and replays it in the training pass, as RL trainers do."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefuse

PROMPT = "A mixture of experts is"
ROUTERS = ".gate.weight", ".router.weight"


def count_changes(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> int:
    """Pairs of a token and a block that have another set of experts."""
    differs = (first[name].sort().values != second[name].sort().values for name in first)
    return sum(int(rows.any(1).sum()) for rows in differs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokens", type=int, default=16)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device)
    print(moefuse.patch(model))

    torch.manual_seed(0)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(arguments.device)
    with moefuse.record_routing(model) as rollout:
        lengths = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}
        tokens = model.generate(prompt, do_sample=True, **lengths)
    print(repr(tokenizer.decode(tokens[0])))
    # The last token was sampled, but has not gone through the model.
    inputs, targets = tokens[:, :-1], tokens[0, 1:]
    total = sum(len(ids) for ids in rollout.values())

    # Stands for the updates that a policy gets between a rollout and its use.
    routers = [p for name, p in model.named_parameters() if name.endswith(ROUTERS)]
    for weight in routers:
        weight.data += 0.05 * weight.std() * torch.randn_like(weight)
    with torch.no_grad(), moefuse.record_routing(model) as free:
        model(inputs)
    print(f"routing freely: {count_changes(rollout, free)} of {total} choices differ")

    model.requires_grad_(False).train().gradient_checkpointing_enable()
    for weight in routers:
        weight.requires_grad_()
    with moefuse.replay_routing(model, rollout), moefuse.record_routing(model) as replayed:
        logits = model(inputs, use_cache=False).logits[0]
    torch.nn.functional.cross_entropy(logits.float(), targets).backward()
    print(f"replaying: {count_changes(rollout, replayed)} of {total} choices differ")
    norm = torch.stack([weight.grad.float().norm() for weight in routers]).norm()
    print(f"the norm of the routers' gradient: {norm:.3g}")


if __name__ == "__main__":
    main()
