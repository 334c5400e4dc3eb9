"""Time and peak memory of loading a layer of Qwen3-30B's shape on the CPU, in each writer's layout.

The index lists all 48 layers, and the shard's header 12 of them, as in a released model.
"""

import json
import math
import random
import re
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

HIDDEN, WIDTH, EXPERTS, GROUP = 2048, 768, 128, 128
LAYERS, LAYERS_IN_SHARD = 48, 12
BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "I32": 4, "U8": 1}

Tensors = dict[str, tuple[str, list[int]]]
Layout = Callable[[int, int], Tensors]


def qweights(codes: list[int], rows: int, columns: int) -> Tensors:
    zeros, scales = [columns // GROUP, rows // 8], [columns // GROUP, rows]
    return {"qweight": ("I32", codes), "qzeros": ("I32", zeros), "scales": ("F16", scales)}


# The quantization_config, and the tensors of a matrix of so many rows and columns.
LAYOUTS: dict[str, tuple[dict[str, object], Layout]] = {
    "BF16": ({}, lambda o, k: {"weight": ("BF16", [o, k])}),
    "FP8": (
        {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
        lambda o, k: {
            "weight": ("F8_E4M3", [o, k]),
            "weight_scale_inv": ("F32", [o // GROUP, k // GROUP]),
        },
    ),
    "NVFP4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        lambda o, k: {
            "weight": ("U8", [o, k // 2]),
            "weight_scale": ("F8_E4M3", [o, k // 16]),
            "weight_scale_2": ("F32", []),
            "input_scale": ("F32", []),
        },
    ),
    "AWQ": ({"quant_method": "awq"}, lambda o, k: qweights([k, o // 8], o, k)),
    "GPTQ": ({"quant_method": "gptq"}, lambda o, k: qweights([k // 8, o], o, k)),
}


def layer_tensors(layout: Layout, layer: int) -> Tensors:
    block = f"model.layers.{layer}.mlp"
    tensors = {f"{block}.gate.weight": ("BF16", [EXPERTS, HIDDEN])}
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    for expert in range(EXPERTS):
        for name, shape in shapes.items():
            module = f"{block}.experts.{expert}.{name}_proj"
            tensors |= {f"{module}.{word}": form for word, form in layout(*shape).items()}
    return tensors


def write(folder: Path, options: dict[str, object], layout: Layout) -> int:
    """Gives the first layer's bytes. The other layers are a hole in the file."""
    config = {"model_type": "qwen3_moe", "hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
    config |= {"moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "num_experts_per_tok": 8}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": options}))
    index, header, end = {}, {}, 0
    for layer in range(LAYERS):
        for name, (dtype, shape) in layer_tensors(layout, layer).items():
            index[name] = f"{layer // LAYERS_IN_SHARD}.safetensors"
            if layer < LAYERS_IN_SHARD:
                start, end = end, end + BYTES[dtype] * math.prod(shape)
                header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    text, noise = json.dumps(header).encode(), random.Random(0).randbytes(1 << 20)
    with (folder / "0.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines([noise] * (end // LAYERS_IN_SHARD // len(noise) + 1))
        file.truncate(8 + len(text) + end)
    return end // LAYERS_IN_SHARD


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(folder: str) -> tuple[float, int]:
    """The processor's seconds, and how far the process's resident memory rose."""
    # It would be imported where it is installed, and blur the peak.
    sys.modules["torch"] = None  # type: ignore[assignment]
    # Naming the class imports the library and NumPy, which are no part of a load.
    from moefuse import Layer

    before, start = resident_bytes("VmRSS"), time.process_time()
    Layer.from_pretrained(folder)
    return time.process_time() - start, resident_bytes("VmHWM") - before


def main() -> None:
    print("| Layout | In the file, MB | Peak, MB | Over | CPU seconds |\n|---|---|---|---|---|")
    for name, (options, layout) in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            size = write(Path(folder), options, layout)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                seconds, peak = pool.submit(measure, folder).result()
        sizes = f"{size / 1e6:.0f} | {peak / 1e6:.0f} | {peak / size - 1:.1%}"
        print(f"| {name} | {sizes} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
