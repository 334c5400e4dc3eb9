"""Our decoders against the `gguf` package's, on blocks of random bytes."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf_blocks import TYPES

ROOT = Path(__file__).parents[2]
ROWS = 128


@pytest.mark.parametrize("name", TYPES)
def test_the_reference_and_the_kernels_decode_as_gguf_does(name):
    kind = gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    # Enough to reach every entry of every code book.
    batches = np.random.default_rng(0).integers(0, 256, (4, ROWS, block_bytes), dtype=np.uint8)
    # Every scale of MXFP4.
    batches[:, :, 0] = np.arange(4 * ROWS).reshape(4, ROWS) % 256
    compared = 0
    for blocks in batches:
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(blocks, kind)
        command = [ROOT / "build/tests/gguf/gguf_decode", f"gguf_{name.lower()}"]
        output = subprocess.check_output(command, input=blocks.tobytes())
        # Random scales may be infinite or NaN.
        ordinary = np.isfinite(expected).all(axis=1)
        compared += ordinary.sum()
        reference, *kernels = np.frombuffer(output, np.float32).reshape(-1, ROWS, size)
        assert kernels
        for ours in (reference, *kernels):
            np.testing.assert_array_equal(ours[ordinary], expected[ordinary])
    assert compared > 460


def test_the_code_books_are_what_the_script_writes():
    written = subprocess.check_output([sys.executable, ROOT / "tools/code_books.py"], text=True)
    assert written == (ROOT / "src/core/code_books.h").read_text()
