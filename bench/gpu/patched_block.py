"""Prints the host's time for one token's call of a patched Transformers block."""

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


def main(device: str = "cuda") -> None:
    x = torch.randn(1, 1, HIDDEN, dtype=torch.bfloat16, device=device)
    print(f"x.neg(): {host_us(x.neg):.1f} us")
    print(f"{'us':12} {'patched':>8} {'with grad':>10} {'router hook':>12}")
    for family in FAMILIES:
        model = model_of(family, device)
        block = next(module for module in model.modules() if hasattr(module, "experts"))
        call = partial(block, x)
        with torch.no_grad():
            report = moefuse.patch(model)
            assert report.blocks[0].replaced == "block", report
            patched = host_us(call)
        with_grad = host_us(call)
        router = block.gate if hasattr(block, "gate") else block.router
        with torch.no_grad(), router.register_forward_hook(lambda *_: None):
            watched = host_us(call)
        print(f"{family:12} {patched:8.1f} {with_grad:10.1f} {watched:12.1f}")


if __name__ == "__main__":
    main()
