"""What is timed, and beside which peers."""

from typing import NamedTuple

SIX_SIZES = (1, 8, 64, 512, 4096, 16384)
EIGHT_SIZES = (1, 8, 64, 512, 2048, 4096, 8192, 16384)
PRESETS = ("qwen3-30b", "deepseek-v4-flash", "minimax-m3", "deepseek-v3")
QWENS = ("qwen3-30b", "qwen3.5-35b")
MXFP4_SHAPES = ("gpt-oss-120b", "deepseek-v4-flash")
INT4_SHAPES = ("kimi-k2.5-tp8", "qwen3-30b")


class Suite(NamedTuple):
    format: str
    shapes: tuple[str, ...]
    peers: tuple[str, ...] = ()
    tokens: tuple[int, ...] = SIX_SIZES
    routings: tuple[str, ...] = ("uniform",)
    # MOEFUSE_ARCH, for the kernel that another GPU would get.
    architecture: str | None = None


SUITES = {
    "fp8": Suite(
        "fp8",
        PRESETS,
        ("mega-moe", "deepgemm-chain", "vllm-triton"),
        routings=("uniform", "skewed"),
    ),
    "fp8-narrow": Suite("fp8", ("deepseek-v3-tp8", "qwen3-30b"), ("deepgemm-chain",), EIGHT_SIZES),
    "precise": Suite("precise", PRESETS, tokens=(1, 8, 64)),
    "bf16": Suite("bf16", QWENS, ("grouped-mm",)),
    "bf16-routed": Suite("bf16", QWENS, tokens=(1, 8, 64), routings=("given",)),
    "mxfp4": Suite("mxfp4", MXFP4_SHAPES, ("humming",)),
    "mxfp4-fp8": Suite("mxfp4-fp8", MXFP4_SHAPES, ("humming",)),
    "int4": Suite("int4", INT4_SHAPES, ("humming",)),
    "int4-routed": Suite("int4", INT4_SHAPES, ("humming",), (1, 8, 64), ("given",)),
    "int4-zero-points": Suite("int4-zero-points", QWENS, ("humming",)),
    "nvfp4": Suite("nvfp4", QWENS, ("humming",)),
    "ampere-mxfp4": Suite("mxfp4", MXFP4_SHAPES, ("marlin",), architecture="sm_80"),
    "ampere-int4": Suite("int4", INT4_SHAPES, ("marlin",), architecture="sm_80"),
    "ampere-bf16": Suite("bf16", ("qwen3-30b",), tokens=(8, 64), architecture="sm_80"),
    "ampere-fp8": Suite("precise", ("qwen3-30b",), tokens=(8, 64), architecture="sm_80"),
}
