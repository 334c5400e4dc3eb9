"""Prints the host's time for one token's call of a patched Transformers block."""

import argparse
from functools import partial
from typing import Any

import torch
import transformers

import moefuse
from timing import host_us

# The host's time does not depend on the widths, so they are small.
HIDDEN = 256
COMMON = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "vocab_size": 8, "pad_token_id": 0}
WIDTHS = {"intermediate_size": 128, "moe_intermediate_size": 128}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {},
    "qwen2_moe": {"shared_expert_intermediate_size": 128},
    "deepseek_v3": {"first_k_dense_replace": 0},
    "gpt_oss": {},
    "llama4_text": {},
}


def model_of(family: str, device: str) -> Any:
    config = transformers.AutoConfig.for_model(family, **COMMON, **WIDTHS, **FAMILIES[family])
    with torch.device(device):
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def measure(family: str, device: str) -> None:
    model = model_of(family, device)
    report = moefuse.patch(model)
    assert report.blocks[0].replaced == "block", report
    block = next(module for module in model.modules() if hasattr(module, "experts"))
    router = block.gate if hasattr(block, "gate") else block.router
    x = torch.randn(1, 1, HIDDEN, dtype=torch.bfloat16, device=device)
    whole = partial(block, x)

    def show(case: str, call: Any = whole) -> None:
        print(f"{family:12} {case:20} {host_us(call):6.1f} us", flush=True)

    with torch.no_grad():
        show("the block")
        show("x.neg()", x.neg)
    show("with gradients")
    with torch.no_grad(), router.register_forward_hook(lambda *_: None):
        show("with a router hook")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, help="by default, each in turn")
    chosen = parser.parse_args().family
    for name in [chosen] if chosen else FAMILIES:
        measure(name, "cuda")
