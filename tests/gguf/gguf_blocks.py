"""Random weights in GGUF's formats, with the values that the `gguf` package reads in them."""

import gguf
import numpy as np

# Where each type's F16 scales lie in a block.
TYPES = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()},
}


def format_of(name):
    return "gguf_mxfp4" if name == "MXFP4" else name.lower()


def random_weights(name, shape, seed):
    """Blocks and their float64 values, which keep a product's deviation near its input's."""
    kind = gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (np.prod(shape) // size, block_bytes), dtype=np.uint8)

    def set_scales(scale):
        for at in TYPES[name]:
            scales = scale * random.uniform(0.5, 1.5, (len(blocks), 1))
            blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
        if name == "MXFP4":
            blocks[:, 0] = 127 + np.log2(scale)
        return gguf.dequantize(blocks, kind)

    values = set_scales(1 / np.sqrt(np.square(set_scales(1)).mean() * shape[-1]))
    return blocks.reshape(*shape[:-1], -1), values.reshape(shape).astype(np.float64)
