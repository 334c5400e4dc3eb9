"""Our decoders against the `gguf` package's, on blocks of random bytes."""

import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

DECODE = Path(__file__).parents[2] / "build/tests/gguf/gguf_decode"
ROWS = 32


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"])
def test_the_reference_and_the_kernels_decode_as_gguf_does(name):
    kind = gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    batches = np.random.default_rng(0).integers(0, 256, (8, ROWS, block_bytes), dtype=np.uint8)
    # Every scale of MXFP4.
    batches[:, :, 0] = np.arange(256).reshape(8, ROWS)
    compared = 0
    for blocks in batches:
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(blocks, kind)
        output = subprocess.check_output([DECODE, f"gguf_{name.lower()}"], input=blocks.tobytes())
        # Random scales may be infinite, NaN, or so large that an offset code overflows.
        ordinary = np.abs(expected).max(axis=1) < 1e37
        compared += ordinary.sum()
        for ours in np.frombuffer(output, np.float32).reshape(2, ROWS, size):
            np.testing.assert_array_equal(ours[ordinary], expected[ordinary])
    assert compared > 230
