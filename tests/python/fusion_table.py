"""What fuses in Transformers' MoE blocks. Run this file to record fusion_counts.csv again."""

import csv
import importlib
import json
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from moefuse._counts import discarded
from moefuse._native import native

TABLE = Path(__file__).with_name("fusion_counts.csv")
HIDDEN = 64
MODES = {"decode": (1, 1), "prefill": (2, 9)}

_SIZES = {"hidden_size": HIDDEN, "intermediate_size": 32, "num_experts_per_tok": 4}
_LOCAL = {"num_local_experts": 16}
_ROUTED = {"n_routed_experts": 16, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5}
# Each family's block, and its options.
FAMILIES = {
    "mixtral": ("MixtralSparseMoeBlock", _LOCAL),
    "qwen3_moe": (
        "Qwen3MoeSparseMoeBlock",
        {"num_experts": 16, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "deepseek_v3": ("DeepseekV3MoE", _ROUTED | {"n_group": 4, "topk_group": 2}),
    "deepseek_v4": ("DeepseekV4SparseMoeBlock", _ROUTED | {"swiglu_limit": 1.0}),
    "glm4_moe": ("Glm4MoeMoE", _ROUTED | {"n_group": 1, "topk_group": 1}),
    "minimax_m2": ("MiniMaxM2SparseMoeBlock", _LOCAL),
    "gpt_oss": ("GptOssMLP", _LOCAL),
}


def make_block(family, implementation="batched_mm"):
    name, options = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **_SIZES, **options)
    config._experts_implementation = implementation
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    # DeepSeek-V4's first layers route by a table of token ids.
    layer = [config.num_hidden_layers - 1] if family == "deepseek_v4" else []
    block = getattr(module, name)(config, *layer).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for tensor in block.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape, generator=generator) / 6)
    return block


def _totals():
    return {
        (pattern, outcome): times - (discarded[pattern] if outcome == "fused" else 0)
        for pattern, pair in json.loads(str(native.fusion_counts())).items()
        for outcome, times in zip(("fused", "declined"), pair, strict=True)
    }


@contextmanager
def counting():
    """Compiles afresh, and on leaving has the times of each (pattern, "fused" or "declined")."""
    torch.compiler.reset()
    before, counts = Counter(_totals()), {}
    yield counts
    counts.update(Counter(_totals()) - before)


def measure(family, mode):
    """The table's rows for one block, then the block's output, compiled and eager."""
    block = make_block(family)
    x = torch.randn(*MODES[mode], HIDDEN, generator=torch.Generator().manual_seed(1))
    with counting() as counts:
        compiled = torch.compile(block, backend="moefuse", fullgraph=True)(x)
    rows = [
        [family, mode, pattern, *(str(counts.get((pattern, o), 0)) for o in ("fused", "declined"))]
        for pattern in sorted({pattern for pattern, _ in counts})
    ]
    return rows, compiled, block(x)


def recorded(of_llama_cpp=False):
    """llama.cpp's rows belong to tests/llama."""
    with TABLE.open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    return [row for row in rows if row[0].startswith("llama.cpp/") == of_llama_cpp]


if __name__ == "__main__":
    table = [row for family in FAMILIES for mode in MODES for row in measure(family, mode)[0]]
    table += recorded(of_llama_cpp=True)
    with TABLE.open("w", newline="") as file:
        header = ["family", "mode", "pattern", "fused", "declined"]
        csv.writer(file, lineterminator="\n").writerows([header, *table])
